package agent

import (
	"fmt"
	"io"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

const hidden = "(hidden)"

// Setting is a variable and the value in effect, which is empty if there is
// none, or if it is left to the provider or the cluster.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Settings lists every variable in Config's order, with secrets hidden.
func (c *Config) Settings() []Setting {
	var all []Setting
	for _, v := range Variables() {
		all = append(all, Setting{v.Name, c.valueOf(v)})
	}
	return all
}

// PrintConfig writes every variable with its value, default and meaning, secrets
// hidden. It does so for a wrong configuration too, and then returns a *ConfigError.
func PrintConfig(w io.Writer, environ map[string]string) error {
	l := load(environ)
	var page strings.Builder
	var section string
	for _, s := range l.settings {
		if s.Section != section {
			section = s.Section
			fmt.Fprintf(&page, "# %s\n\n", section)
		}
		value, origin := l.config.valueOf(s.Variable), ""
		switch {
		case s.problem != nil && s.value != "":
			value, origin = s.shown(), "  (not valid)"
		case s.value == "":
			origin = "  (not set)"
		case s.givenAs != s.Name:
			origin = "  (set as " + s.givenAs + ")"
		}
		byDefault := s.Default
		if byDefault == "" {
			byDefault = "none"
		}
		fmt.Fprintf(&page, "%s=%s%s\n    %s\n    Default: %s\n\n", s.Name, value, origin, s.Meaning, byDefault)
	}

	page.WriteString("# Telemetry\n\nThe OTEL_* variables have their standard meaning. With none set, nothing is exported.\n")
	for _, name := range slices.Sorted(maps.Keys(environ)) {
		switch {
		case !strings.HasPrefix(name, "OTEL_") || environ[name] == "":
		case strings.HasSuffix(name, "_HEADERS"):
			fmt.Fprintf(&page, "%s=%s\n", name, hidden)
		default:
			fmt.Fprintf(&page, "%s=%s\n", name, redact(environ[name]))
		}
	}
	if _, err := io.WriteString(w, page.String()); err != nil {
		return err
	}
	return l.err()
}

func (c *Config) valueOf(v Variable) string {
	field := reflect.ValueOf(c).Elem().FieldByIndex(v.field.Index)
	switch {
	case field.IsZero() && v.field.Tag.Get("envDefault") == "":
		return ""
	case v.Secret:
		return hidden
	}
	return hideTokens(format(field))
}

// format writes a value so that its variable would accept it.
func format(field reflect.Value) string {
	switch value := field.Interface().(type) {
	case PathList:
		return strings.Join(value, ":")
	case FolderList:
		return strings.Join(value, ",")
	case Bytes:
		return resource.NewQuantity(int64(value), resource.BinarySI).String()
	case MilliCPU:
		return resource.NewMilliQuantity(int64(value), resource.DecimalSI).String()
	case resource.Quantity:
		return fmt.Sprint(value.Value())
	case DiskShare:
		if value.Percent != 0 {
			return fmt.Sprint(value.Percent, "%")
		}
		return format(reflect.ValueOf(value.Size))
	case UIDRange:
		return fmt.Sprintf("%d-%d", value.First, value.Last)
	case Mirror:
		return value.Registry + "=" + redact(fmt.Sprint(value.URL))
	case BindAddress:
		if value == "" {
			return "off"
		}
	case LogLevel:
		if slog.Level(value) < slog.LevelDebug {
			return "trace"
		}
		return strings.ToLower(slog.Level(value).String())
	}

	var items []string
	switch field.Kind() {
	case reflect.Slice:
		for _, item := range field.Seq2() {
			items = append(items, format(item))
		}
	case reflect.Map:
		for key, item := range field.Seq2() {
			items = append(items, key.String()+"="+format(item))
		}
		slices.Sort(items)
	default:
		return fmt.Sprint(field.Interface())
	}
	return strings.Join(items, ",")
}
