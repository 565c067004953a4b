"""The stack's end of the link: it takes requests from the book, and runs each in a worker."""
