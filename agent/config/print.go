package config

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Setting is a variable and the value in effect, which is empty if there is
// none, or if it is left to the provider or the cluster.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Settings lists every variable, with secrets hidden.
func (c *Config) Settings() []Setting {
	var all []Setting
	for _, v := range c.Loader.Variables {
		all = append(all, Setting{v.Name, v.Value()})
	}
	return all
}

// Print writes every variable with its value, default and meaning, secrets hidden.
// Those that are set come first, and the others follow by section.
func (c *Config) Print(w io.Writer) error {
	var set, rest strings.Builder
	var section string
	for _, v := range c.Loader.Variables {
		if v.Given != "" {
			printVariable(&set, v)
			continue
		}
		if v.Section != section {
			section = v.Section
			fmt.Fprintf(&rest, "# %s\n\n", section)
		}
		printVariable(&rest, v)
	}
	for _, name := range slices.Sorted(maps.Keys(c.environ)) {
		switch {
		case !strings.HasPrefix(name, "OTEL_") || c.environ[name] == "":
		case strings.HasSuffix(name, "_HEADERS"):
			fmt.Fprintf(&set, "%s=%s\n\n", name, setting.Hidden)
		default:
			fmt.Fprintf(&set, "%s=%s\n\n", name, setting.Redact(c.environ[name]))
		}
	}
	rest.WriteString("# Telemetry\n\nThe OTEL_* variables have their standard meaning. With none set, nothing is exported.\n")
	_, err := fmt.Fprintf(w, "# What is set\n\n%s%s", cmp.Or(set.String(), "Nothing.\n\n"), &rest)
	return err
}

func printVariable(page *strings.Builder, v *setting.Variable) {
	value := v.Value()
	switch {
	case v.Problem != nil && v.Given != "":
		value = v.Quoted() + "  (not valid)"
	case v.Given == "":
		value += "  (not set)"
	case v.GivenAs != v.Name:
		value += "  (set as " + v.GivenAs + ")"
	}
	fmt.Fprintf(page, "%s=%s\n", v.Name, value)
	if v.Meaning != "" {
		fmt.Fprintf(page, "    %s\n", v.Meaning)
	}
	fmt.Fprintf(page, "    Default: %s\n\n", cmp.Or(v.Default, v.DefaultNote, "none"))
}

// UnknownVariable is a variable that looks like a setting and is none.
// Nearest is the setting that was probably meant, or empty.
type UnknownVariable struct {
	Name, Nearest string
}

// UnknownVariables finds the VKUBELET_ variables that neither the agent, a listed provider nor the gateway has.
func (c *Config) UnknownVariables() []UnknownVariable {
	return unknownVariables(slices.Concat(c.Loader.Variables, declareGatewayServer(nil).Loader.Variables), c.environ)
}

func unknownVariables(variables []*setting.Variable, environ map[string]string) []UnknownVariable {
	var known []string
	for _, v := range variables {
		known = append(known, v.Name)
		if v.Alias != "" {
			known = append(known, v.Alias)
		}
	}
	// What Kubernetes adds to a pod for each Service whose name starts with vkubelet.
	serviceLink := regexp.MustCompile(`_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_[A-Z]+)?$`)

	var unknown []UnknownVariable
	for _, name := range slices.Sorted(maps.Keys(environ)) {
		upper := strings.ToUpper(strings.TrimSpace(name))
		if !strings.HasPrefix(upper, prefix) || slices.Contains(known, name) ||
			serviceLink.MatchString(name) || setting.IsServiceLink(environ[name]) {
			continue
		}
		nearest := slices.MinFunc(known, func(a, b string) int { return distance(upper, a) - distance(upper, b) })
		// Beyond a third of its letters, the name is more likely another program's than a typing error.
		if distance(upper, nearest) > max(2, (len(upper)-len(prefix))/3) {
			nearest = ""
		}
		unknown = append(unknown, UnknownVariable{name, nearest})
	}
	return unknown
}

const prefix = "VKUBELET_"

// distance also tries the typed name without its prefix, which some real names lack.
func distance(typed, known string) int {
	return min(levenshtein.ComputeDistance(typed, known), levenshtein.ComputeDistance(strings.TrimPrefix(typed, prefix), known))
}
