"""One HTML page about runs, scores and fits. It only reads their folders, and never needs torch."""
