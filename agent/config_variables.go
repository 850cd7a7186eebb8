package agent

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
)

// Variable describes one environment variable of Config.
type Variable struct {
	Section          string
	Name, Alias      string
	Default, Allowed string
	Meaning          string
	// Secret says that the value is never shown.
	Secret bool

	field    reflect.StructField
	keywords []string
}

// Variables lists them in Config's order.
func Variables() []Variable {
	var all []Variable
	var section string
	for field := range reflect.TypeFor[Config]().Fields() {
		tag := field.Tag.Get
		if tag("env") == "" {
			continue
		}
		if tag("section") != "" {
			section = tag("section")
		}
		v := Variable{
			Section: section, Name: tag("env"), Alias: tag("alias"),
			Default: tag("envDefault") + tag("default"), Allowed: allowed(field), Meaning: tag("doc"),
			Secret: tag("secret") != "", field: field,
		}
		if tag("oneof") != "" {
			v.keywords = strings.Split(tag("oneof"), ",")
		}
		all = append(all, v)
	}
	return all
}

func allowed(field reflect.StructField) string {
	tag := field.Tag.Get
	bounds := "at least " + tag("min")
	if tag("max") != "" {
		bounds = fmt.Sprintf("from %s to %s", tag("min"), tag("max"))
	}
	switch field.Type {
	case reflect.TypeFor[bool]():
		return "true or false (also yes, no, on, off, 1, 0)"
	case reflect.TypeFor[int]():
		return "a whole number, " + bounds
	case reflect.TypeFor[time.Duration]():
		return "a duration such as 30s or 2m, " + bounds
	case reflect.TypeFor[Bytes]():
		return "a size such as 512Mi, 8Gi or 8G, " + bounds
	case reflect.TypeFor[netip.Addr]():
		return "one IPv4 or IPv6 address"
	case reflect.TypeFor[LabelValue]():
		return "up to 63 letters, digits, hyphens, underscores and dots, with a letter or digit at each end"
	}
	return tag("allowed") + strings.ReplaceAll(tag("oneof"), ",", ", ")
}

// UnknownVariable is a variable that looks like a setting and is none.
type UnknownVariable struct {
	Name, Nearest string
}

// UnknownVariables finds the VKUBELET_ variables that LoadConfig ignores.
func UnknownVariables(environ map[string]string) []UnknownVariable {
	var known []string
	for _, v := range Variables() {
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
			serviceLink.MatchString(name) || isServiceLink(environ[name]) {
			continue
		}
		nearest := slices.MinFunc(known, func(a, b string) int { return distance(upper, a) - distance(upper, b) })
		unknown = append(unknown, UnknownVariable{name, nearest})
	}
	return unknown
}

const prefix = "VKUBELET_"

// distance also tries the typed name without its prefix, which some real names lack.
func distance(typed, known string) int {
	return min(levenshtein.ComputeDistance(typed, known), levenshtein.ComputeDistance(strings.TrimPrefix(typed, prefix), known))
}

func isServiceLink(value string) bool {
	return strings.HasPrefix(value, "tcp://") || strings.HasPrefix(value, "udp://") || strings.HasPrefix(value, "sctp://")
}
