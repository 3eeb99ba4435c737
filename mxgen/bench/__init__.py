"""Times mxgen beside its peers. Suites, results, tables and plots need neither torch nor a GPU."""
