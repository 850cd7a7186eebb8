package agent

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/caarlos0/env/v10"

	"github.com/vkubelet/vkubelet/agent/statedir"
)

// ConfigError lists every mistake in the configuration.
type ConfigError struct {
	// Mistakes each name the variable, its value and what is allowed.
	Mistakes []string
}

func (e *ConfigError) Error() string {
	return "the configuration is not valid:\n  " + strings.Join(e.Mistakes, "\n  ")
}

// LoadConfig reads the settings from environ, fills in the defaults and loads
// the files that they name. Its error is a *ConfigError.
func LoadConfig(environ map[string]string) (*Config, error) {
	l := load(environ)
	if err := l.err(); err != nil {
		return nil, err
	}
	return &l.config, nil
}

func load(environ map[string]string) *loader {
	l := newLoader(environ)
	l.parse()
	l.checkProvider()
	l.checkNode()
	l.checkListeners()
	l.resolveStateDir()
	l.loadCredentials()
	l.loadCertificates()
	l.checkContainer()
	l.checkRemote()
	l.checkElection()
	l.checkGates()
	return l
}

// loadResetConfig is LoadConfig for the tenant of a state directory, whichever
// the environment names. It reads no file.
func loadResetConfig(environ map[string]string, tenant statedir.Tenant) (*Config, error) {
	environ = maps.Clone(environ)
	environ["VKUBELET_PROVIDER"] = tenant.Provider
	l := newLoader(environ)
	l.parse()
	l.checkProvider()
	l.resolveStateDir()
	l.config.NodeName = tenant.Node
	return &l.config, l.err()
}

// StateDir returns the state directory, whatever the other settings are.
func StateDir(environ map[string]string) (string, error) {
	l := newLoader(environ)
	l.settings = slices.DeleteFunc(l.settings, func(s *setting) bool { return s.Name != "VKUBELET_STATE_DIR" })
	l.parse()
	l.resolveStateDir()
	return string(l.config.StateDir), l.err()
}

// setting is a variable as the operator gave it.
type setting struct {
	Variable
	// givenAs is the name or the alias.
	givenAs string
	value   string
	// problem is the first thing found wrong; any other would follow from it.
	problem error
}

func (s *setting) refuse(err error) {
	if s.problem != nil {
		return
	}
	// A parser's error may quote the value.
	if s.problem = err; err != nil && hideTokens(err.Error()) != err.Error() {
		s.problem = errors.New(hideTokens(err.Error()))
	}
}

func (s *setting) shown() string {
	if s.Secret {
		return hidden
	}
	return show(s.value)
}

type loader struct {
	environ  map[string]string
	settings []*setting
	config   Config
}

func newLoader(environ map[string]string) *loader {
	l := &loader{environ: environ}
	for _, v := range Variables() {
		s := &setting{Variable: v, givenAs: v.Name, value: tidy(environ[v.Name])}
		switch other := tidy(environ[v.Alias]); {
		case v.Alias == "" || other == "":
		case s.value == "":
			s.givenAs, s.value = v.Alias, other
		case s.value != other:
			s.refuse(fmt.Errorf("its other name is set to something else (%s=%s), so unset one of them", v.Alias, show(other)))
		}
		l.settings = append(l.settings, s)
	}
	return l
}

// tidy drops the space and the pair of quotes that env files leave round a value.
func tidy(value string) string {
	value = strings.TrimSpace(value)
	if last := len(value) - 1; last > 0 && value[0] == value[last] && (value[0] == '"' || value[0] == '\'') {
		return strings.TrimSpace(value[1:last])
	}
	return value
}

// parse fills the config, and notes what is wrong with each value on its own.
func (l *loader) parse() {
	values := map[string]string{}
	for _, s := range l.settings {
		if s.value == "" || s.problem != nil {
			continue
		}
		if values[s.Name], s.problem = l.canonical(s); s.problem != nil {
			delete(values, s.Name)
		}
	}

	err := env.ParseWithOptions(&l.config, env.Options{Environment: values, FuncMap: map[reflect.Type]env.ParserFunc{
		reflect.TypeFor[bool]():          func(text string) (any, error) { return parseBool(text) },
		reflect.TypeFor[int]():           func(text string) (any, error) { return parseInt(text) },
		reflect.TypeFor[time.Duration](): func(text string) (any, error) { return parseDuration(text) },
	}})
	all, _ := errors.AsType[env.AggregateError](err)
	for _, s := range l.settings {
		for _, err := range all.Errors {
			if failure, ok := errors.AsType[env.ParseError](err); ok && failure.Name == s.field.Name {
				s.refuse(failure.Err)
			}
		}
		if s.value != "" {
			s.refuse(checkRange(reflect.ValueOf(l.config).FieldByIndex(s.field.Index), s.field.Tag))
		}
	}
}

func (l *loader) expandHome(path string) string {
	if strings.HasPrefix(path, "~/") && l.environ["HOME"] != "" {
		return l.environ["HOME"] + path[1:]
	}
	return path
}

// canonical returns the value as its type's parser should see it.
func (l *loader) canonical(s *setting) (string, error) {
	isPath := s.field.Type == reflect.TypeFor[Path]() || s.field.Type == reflect.TypeFor[PathList]()
	switch {
	case isPath && looksLikeContent(s.value):
		return "", errors.New("this looks like a file's content, not its path")
	case strings.Contains(s.value, " #") || strings.Contains(s.value, "\t#"):
		return "", errors.New("a comment needs a line of its own")
	case isServiceLink(s.value):
		return "", errors.New("this looks like Kubernetes' link to a Service of that name; set the variable yourself, or enableServiceLinks: false in the agent's pod")
	case s.field.Type == reflect.TypeFor[FolderList]():
		folders := splitPaths(strings.ReplaceAll(s.value, ",", ":"))
		for i, folder := range folders {
			folders[i] = l.expandHome(tidy(folder))
		}
		return strings.Join(folders, ":"), nil
	case isPath:
		return l.expandHome(s.value), nil
	case s.keywords == nil:
		return s.value, nil
	}
	for _, keyword := range s.keywords {
		if strings.EqualFold(keyword, s.value) {
			return keyword, nil
		}
	}
	return "", errors.New("unknown value")
}

func checkRange(field reflect.Value, tag reflect.StructTag) error {
	bound := func(name string) (n int64, ok bool) {
		var err error
		switch text := tag.Get(name); field.Interface().(type) {
		case time.Duration:
			var d time.Duration
			d, err = parseDuration(text)
			n = int64(d)
		case Bytes:
			err = (*Bytes)(&n).UnmarshalText([]byte(text))
		case MilliCPU:
			err = (*MilliCPU)(&n).UnmarshalText([]byte(text))
		default:
			var i int
			i, err = parseInt(text)
			n = int64(i)
		}
		return n, err == nil
	}
	if least, ok := bound("min"); ok && field.Int() < least {
		return errors.New("too small")
	}
	if most, ok := bound("max"); ok && field.Int() > most {
		return errors.New("too large")
	}
	return nil
}

func (l *loader) setting(name string) *setting {
	return l.settings[slices.IndexFunc(l.settings, func(s *setting) bool { return s.Name == name })]
}

func (l *loader) refuse(name, format string, args ...any) {
	l.setting(name).refuse(fmt.Errorf(format, args...))
}

func (l *loader) failed(name string) bool { return l.setting(name).problem != nil }

func (l *loader) err() error {
	var mistakes []string
	for _, s := range l.settings {
		if s.problem == nil {
			continue
		}
		given := s.givenAs + "=" + s.shown()
		if s.value == "" {
			given = s.Name + " is not set"
		}
		mistakes = append(mistakes, fmt.Sprintf("%s: %v; allowed: %s", given, s.problem, s.Allowed))
	}
	if mistakes == nil {
		return nil
	}
	return &ConfigError{mistakes}
}
