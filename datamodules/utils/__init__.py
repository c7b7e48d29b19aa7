"""The ground floor, with no vision in it: errors, files, seeded draws and tables."""
