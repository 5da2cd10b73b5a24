"""What a mask is: a hashable formula over per-query and per-key integer vectors, plus leaves."""
