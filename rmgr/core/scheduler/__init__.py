"""Which pending job starts where."""
