"""The smallest whole project: a classifier that untangles spirals. Replace its parts with your own."""
