"""HTML, CSS and JavaScript of the replay page."""
