from primcache.cli import main

main(prog_name="primcache")
