"""What training shares between the two papers: the phase interface, its loop, the best model."""
