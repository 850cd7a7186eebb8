package provider

import (
	"slices"
	"strings"
)

// DefaultTerminal is what container runtimes add to the environment of a terminal.
const DefaultTerminal = "TERM=xterm"

// Environ returns the variables as NAME=value.
func (e Env) Environ() []string {
	environ := make([]string, len(e.Vars))
	for i, variable := range e.Vars {
		environ[i] = variable.Name + "=" + variable.Value
	}
	return environ
}

// WithDefaults adds each NAME=value of defaults whose name environ lacks.
func WithDefaults(environ []string, defaults ...string) []string {
	environ = slices.Clip(environ)
	for _, entry := range defaults {
		name, _, _ := strings.Cut(entry, "=")
		if !slices.ContainsFunc(environ, func(set string) bool { return strings.HasPrefix(set, name+"=") }) {
			environ = append(environ, entry)
		}
	}
	return environ
}
