"""Small, complete training projects. Each is ordinary Lightning code on the public interface."""
