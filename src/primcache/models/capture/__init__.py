"""``optimize(compile=True)``: finds the blocks of a model, and traces each kind once."""
