"""Read files, folders and hub data sets as documents."""
