"""Problems that are answered in one reply: code, mathematics and questions."""
