"""What a mask means at a size: its vectors, cells, tiles and plans."""
