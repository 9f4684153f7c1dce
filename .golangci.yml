version: "2"
run:
  build-tags: [kubeapiserver]
linters:
  default: standard
  enable: [copyloopvar, errorlint, gocritic, misspell, nilerr, nolintlint, revive, unconvert, unparam, usetesting]
  exclusions:
    rules:
      - {path: example_test\.go, text: exitAfterDefer} # Examples handle errors as a short program would
      - {linters: [unused], text: (wiring|kept|running) is unused} # hidden.Of reaches these through an interface
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln, (*github.com/modrev-kv/modrev/store.Store).Close, (*github.com/modrev-kv/modrev/examples/guide.DB).Close]
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: error-naming
        - name: indent-error-flow
        - name: receiver-naming
        - name: var-naming
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/modrev-kv/modrev]
