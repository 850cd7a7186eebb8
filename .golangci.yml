version: "2"

run:
  tests: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gochecknoinits
    - gocritic
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - sloglint
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    sloglint:
      no-global: all
      kv-only: true
      static-msg: true
      msg-style: lowercased
      key-naming-case: camel
      # One key for one thing: error, pod (namespace/name), uid, container, node, path and address.
      forbidden-keys: [time, level, msg, source, err, cause, podUID, podName, nodeName, file, dir, folder, addr]
  exclusions:
    presets:
      - comments
      - common-false-positives
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
