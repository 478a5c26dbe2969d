"""What a command found and did: the record, and its words and page."""
