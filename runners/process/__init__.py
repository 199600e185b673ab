"""Work in a process of its own, and the messages that go to and from it."""
