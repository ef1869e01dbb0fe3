"""The agents' connections and datagrams."""
