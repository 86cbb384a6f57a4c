from html.parser import HTMLParser

from support.verbose_logs import call, conv, onednn_log, primcache_log, read_log

from primcache import report

MARKUP = "<script>alert(1)</script><img src=x>\x1b]0;title\x07\x9b2J\u202e[bold]"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def test_text_from_a_log_stays_text(tmp_path):
    log = onednn_log([conv(impl=f"ref:{MARKUP}")])
    log += primcache_log([call("fallback", MARKUP, op=MARKUP, detail=MARKUP, site=MARKUP)])
    result = read_log(tmp_path, [*log, f"onednn_verbose,{MARKUP}"])
    page = Page(result.to_html())
    assert page.all("script") == page.all("img") == []
    for text in (page.text, str(result)):
        assert r"<script>alert(1)</script><img" in text
        assert r"\x1b]0;title\x07\x9b2J\u202e[bold]" in text
        assert text.replace("\n", "").isprintable()


def test_the_page_has_two_charts_and_loads_nothing(tmp_path):
    result = read_log(tmp_path, onednn_log(list(map(conv, range(10, 30))) * 3, capacity=5))
    page = Page(result.to_html())
    labels = [chart["aria-label"] for chart in page.all("svg")]
    assert labels == ["Misses over time", "Hit rate against capacity"]
    assert len(page.all("polyline")) == 2
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
    assert result.to_dict()["findings"][0]["advice"] in page.text


def test_the_miss_curve_goes_flat_when_the_cache_is_warm(tmp_path):
    figures = read_log(tmp_path, onednn_log(list(map(conv, range(100))) * 10)).to_dict()
    curve = dict(map(tuple, figures["caches"][0]["misses_over_time"]))
    assert (curve[0], curve[4], curve[10], curve[100]) == (0, 40, 100, 100)


def test_the_text_opens_with_the_verdict_and_names_a_single_miss():
    text = str(report.from_events([call("miss", "shape", detail="input dim 1: 37 -> 41")]))
    assert text.startswith("primcache: 0.5 ms building (18%), 2.2 ms executing. The log is too")
    assert "softmax: miss, shape (input dim 1: 37 -> 41), 0.5 ms, at /app/model.py:12" in text


def test_changing_the_dictionary_leaves_the_report_alone():
    result = report.from_events([call("fallback", "dtype")])
    result.to_dict()["findings"].clear()
    assert len(result.to_dict()["findings"]) == 1
