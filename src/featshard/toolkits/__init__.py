"""Views of a store for other toolkits. They copy no array."""
