"""From a user's files to cached samples: `readers` makes documents, `formats` encodes them, `build` stores them."""
