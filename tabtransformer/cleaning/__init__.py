"""What a backbone can say of single cells, with no label: what fills a gap, and what is wrong."""
