"""A seeded fuzzer over every operator. docs/development.md describes it."""
