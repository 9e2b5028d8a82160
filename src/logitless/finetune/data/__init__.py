"""From a user's files to cached samples: `sources` reads documents, `formats` encodes them, `build` stores them."""
