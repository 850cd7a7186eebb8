package setting

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caarlos0/env/v10"
	certutil "k8s.io/client-go/util/cert"
)

// Loader fills structs from an environment, and collects every mistake under the
// variable at fault, so that the operator sees them all at once.
type Loader struct {
	// Variables are in the order of their declaration.
	Variables []*Variable
	// SecretFiles are the files with keys or tokens that the settings name. The agent
	// warns of one that everyone can read.
	SecretFiles []string

	environ map[string]string
}

// NewLoader returns a loader with no variables. Call Declare for each struct, and then Parse.
func NewLoader(environ map[string]string) *Loader { return &Loader{environ: environ} }

// Parse fills one struct from environ, defaults included, as a test may want to.
func Parse(environ map[string]string, settings any) error {
	l := NewLoader(environ)
	if _, err := l.Declare("", settings); err != nil {
		return err
	}
	l.Parse()
	for _, v := range l.Variables {
		if v.Missing() {
			v.refuse(errors.New("it is required"))
		}
	}
	var problems []error
	for _, mistake := range l.Mistakes() {
		problems = append(problems, errors.New(mistake))
	}
	return errors.Join(problems...)
}

// Declare adds the variables of the struct that settings points to, and returns them.
// section is the heading of those that name none. An error is the programmer's mistake.
func (l *Loader) Declare(section string, settings any) ([]*Variable, error) {
	pointer := reflect.ValueOf(settings)
	if pointer.Kind() != reflect.Pointer || pointer.Elem().Kind() != reflect.Struct {
		return nil, fmt.Errorf("%T is not a pointer to a struct", settings)
	}
	variables, err := variablesOf(section, pointer.Elem())
	if err != nil {
		return nil, err
	}
	for i, v := range variables {
		switch earlier := l.findEither(v.Name, v.Alias); {
		case earlier == nil:
			l.Variables = append(l.Variables, v)
		case earlier.group == v.group && earlier.field.Name == v.field.Name:
			earlier.targets = append(earlier.targets, v.targets...)
			variables[i] = earlier
		default:
			return nil, fmt.Errorf("%s is declared twice, by %s.%s and by %s.%s", v.Name, earlier.group, earlier.field.Name, v.group, v.field.Name)
		}
	}
	return variables, nil
}

func (l *Loader) findEither(name, alias string) *Variable {
	for _, v := range l.Variables {
		if names := []string{v.Name, v.Alias}; slices.Contains(names, name) || alias != "" && slices.Contains(names, alias) {
			return v
		}
	}
	return nil
}

// Variable returns the one with this name. It panics if no struct declares it.
func (l *Loader) Variable(name string) *Variable {
	v := l.findEither(name, "")
	if v == nil {
		panic("setting: no struct declares the variable " + name)
	}
	return v
}

// Getenv returns a variable that is not a setting, such as HOME.
func (l *Loader) Getenv(name string) string { return l.environ[name] }

// Given reports whether the operator set the variable.
func (l *Loader) Given(name string) bool { return l.Variable(name).Given != "" }

// Failed reports whether the variable has been refused.
func (l *Loader) Failed(name string) bool { return l.Variable(name).Problem != nil }

// Refuse says what is wrong with a variable, unless it has been refused already.
// The message will get the variable's name, its value and what is allowed.
func (l *Loader) Refuse(name, format string, args ...any) {
	l.Variable(name).refuse(fmt.Errorf(format, args...))
}

// Mistakes returns a line for each variable that has been refused.
func (l *Loader) Mistakes() []string {
	var mistakes []string
	for _, v := range l.Variables {
		if v.Problem == nil {
			continue
		}
		given := v.GivenAs + "=" + v.Quoted()
		if v.Given == "" {
			given = v.Name + " is not set"
		}
		mistakes = append(mistakes, fmt.Sprintf("%s: %v; allowed: %s", given, v.Problem, v.Allowed))
	}
	return mistakes
}

// ReadFile returns the content of the file that a variable names, and refuses the
// variable if it cannot. An empty path gives nil.
func (l *Loader) ReadFile(name string, path Path) []byte {
	if path == "" {
		return nil
	}
	content, err := os.ReadFile(string(path))
	l.Variable(name).refuse(err)
	return content
}

// ReadSecretFile is ReadFile for a key or a token. It adds the file to SecretFiles.
func (l *Loader) ReadSecretFile(name string, path Path) []byte {
	if path != "" {
		l.SecretFiles = append(l.SecretFiles, string(path))
	}
	return l.ReadFile(name, path)
}

// ReadAuthorities is ReadFile for PEM certificates. It returns nil if there is a mistake.
func (l *Loader) ReadAuthorities(name string, path Path) []byte {
	if path == "" {
		return nil
	}
	bundle := l.ReadFile(name, path)
	if _, err := certutil.ParseCertsPEM(bundle); err != nil {
		l.Variable(name).refuse(err)
		return nil
	}
	return bundle
}

// ReadKeyPair loads a certificate and its key, which two variables name. It returns
// nil if neither is set, or if there is a mistake.
func (l *Loader) ReadKeyPair(certName, keyName string, certFile, keyFile Path) *tls.Certificate {
	cert := l.ReadFile(certName, certFile)
	key := l.ReadSecretFile(keyName, keyFile)
	switch {
	case l.Failed(certName) || l.Failed(keyName) || certFile == "" && keyFile == "":
	case certFile == "":
		l.Refuse(certName, "%s needs it", keyName)
	case keyFile == "":
		l.Refuse(keyName, "%s needs it", certName)
	default:
		pair, err := tls.X509KeyPair(cert, key)
		if err == nil {
			return &pair
		}
		l.Refuse(certName, "it makes no pair with %s=%q: %w", keyName, keyFile, err)
	}
	return nil
}

// IsServiceLink reports whether a value is one that Kubernetes gives a pod's
// variable for a Service, whose name may happen to be that of a setting.
func IsServiceLink(value string) bool {
	return strings.HasPrefix(value, "tcp://") || strings.HasPrefix(value, "udp://") || strings.HasPrefix(value, "sctp://")
}

// Parse fills the declared fields, and refuses each value that is wrong in itself.
// A field whose variable has neither a value nor a default is left as it is.
func (l *Loader) Parse() {
	for _, v := range l.Variables {
		l.readGiven(v)
		var text string
		if v.Given != "" && v.Problem == nil {
			var err error
			text, err = l.canonical(v)
			v.refuse(err)
		}
		if text = cmp.Or(text, v.Default); text == "" {
			continue
		}
		value, err := parseAs(v.field, text)
		if err != nil {
			v.refuse(withoutValue(err, v))
			continue
		}
		for _, target := range v.targets {
			target.Set(value)
		}
		v.refuse(checkRange(v.field, reflect.Indirect(value)))
	}
}

// withoutValue replaces a parser's error if it quotes what may be a secret.
func withoutValue(err error, v *Variable) error {
	// This one may quote a single item of a list.
	_, quotesNumber := errors.AsType[*strconv.NumError](err)
	// A very short value is in any message by chance.
	quotesValue := len(v.Given) > 3 && strings.Contains(err.Error(), v.Given) && (v.Secret || hidePasswords(v.Given) != v.Given)
	if quotesValue || v.Secret && quotesNumber {
		return errors.New("not a valid value")
	}
	return err
}

// readGiven finds the operator's text, under either of the variable's names.
func (l *Loader) readGiven(v *Variable) {
	v.GivenAs = v.Name
	v.Given = tidy(l.environ[v.Name])
	switch other := tidy(l.environ[v.Alias]); {
	case v.Alias == "" || other == "":
	case v.Given == "":
		v.GivenAs = v.Alias
		v.Given = other
	case v.Given != other && v.Secret:
		v.refuse(fmt.Errorf("its other name is set to something else (%s), so unset one of them", v.Alias))
	case v.Given != other:
		v.refuse(fmt.Errorf("its other name is set to something else (%s=%s), so unset one of them", v.Alias, Quote(other)))
	}
}

// tidy drops the space and the pair of quotes that env files leave round a value.
func tidy(value string) string {
	value = strings.TrimSpace(value)
	if last := len(value) - 1; last > 0 && value[0] == value[last] && (value[0] == '"' || value[0] == '\'') {
		return strings.TrimSpace(value[1:last])
	}
	return value
}

// canonical returns the text as its type's parser should see it.
func (l *Loader) canonical(v *Variable) (string, error) {
	isPath := v.field.Type == reflect.TypeFor[Path]() || v.field.Type == reflect.TypeFor[PathList]()
	switch {
	case isPath && looksLikeContent(v.Given):
		return "", errors.New("this looks like a file's content, not its path")
	case strings.Contains(v.Given, " #") || strings.Contains(v.Given, "\t#"):
		return "", errors.New("a comment needs a line of its own")
	case IsServiceLink(v.Given) && (isPath || strings.HasPrefix(v.Name, "VKUBELET_") || strings.HasSuffix(v.Name, "_PORT")):
		return "", errors.New("this looks like Kubernetes' link to a Service of that name; set the variable yourself, or enableServiceLinks: false in the agent's pod")
	case v.field.Type == reflect.TypeFor[FolderList]():
		folders := splitPaths(strings.ReplaceAll(v.Given, ",", ":"))
		for i, folder := range folders {
			folders[i] = l.expandHome(tidy(folder))
		}
		return strings.Join(folders, ":"), nil
	case isPath:
		return l.expandHome(v.Given), nil
	case v.Keywords == nil:
		return v.Given, nil
	}
	for _, keyword := range v.Keywords {
		if strings.EqualFold(keyword, v.Given) {
			return keyword, nil
		}
	}
	return "", errors.New("unknown value")
}

func (l *Loader) expandHome(path string) string {
	if strings.HasPrefix(path, "~/") && l.environ["HOME"] != "" {
		return l.environ["HOME"] + path[1:]
	}
	return path
}

// parseAs reads text as a value of the field's type. The library is given a struct of
// that field alone, because its errors name fields, which two groups may name alike.
func parseAs(field reflect.StructField, text string) (reflect.Value, error) {
	tag := `env:"VALUE" ` + field.Tag
	holder := reflect.New(reflect.StructOf([]reflect.StructField{{Name: "Value", Type: field.Type, Tag: tag}}))
	err := env.ParseWithOptions(holder.Interface(), env.Options{
		Environment: map[string]string{"VALUE": text},
		FuncMap: map[reflect.Type]env.ParserFunc{
			reflect.TypeFor[bool]():          func(text string) (any, error) { return ParseBool(text) },
			reflect.TypeFor[int]():           func(text string) (any, error) { return parseInt(text) },
			reflect.TypeFor[time.Duration](): func(text string) (any, error) { return parseDuration(text) },
		},
	})
	if all, ok := errors.AsType[env.AggregateError](err); ok {
		if failure, ok := errors.AsType[env.ParseError](all.Errors[0]); ok {
			err = failure.Err
		}
	}
	return holder.Elem().Field(0), err
}

func checkRange(field reflect.StructField, value reflect.Value) error {
	compareTo := func(tag string) int {
		text := field.Tag.Get(tag)
		if text == "" {
			return 0
		}
		bound, _ := parseAs(field, text) // Declare has tried it
		switch bound = reflect.Indirect(bound); {
		case value.CanInt():
			return cmp.Compare(value.Int(), bound.Int())
		case value.CanUint():
			return cmp.Compare(value.Uint(), bound.Uint())
		case value.CanFloat():
			return cmp.Compare(value.Float(), bound.Float())
		}
		return 0
	}
	switch {
	case compareTo("min") < 0:
		return errors.New("too small")
	case compareTo("max") > 0:
		return errors.New("too large")
	}
	return nil
}
