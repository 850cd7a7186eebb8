package setting

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/caarlos0/env/v10"
)

// Parse fills the declared fields, and refuses each value that is wrong in itself.
// A field whose variable has neither a value nor a default is left as it is.
func (l *Loader) Parse() {
	for _, v := range l.Variables {
		l.take(v)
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

// take finds the operator's text, under either of the variable's names.
func (l *Loader) take(v *Variable) {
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
	tag := reflect.StructTag(`env:"VALUE" ` + field.Tag)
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
