// Package setting reads environment variables into structs, and has the types of
// their values. A setting is one exported field, with these tags:
//
//	env          the variable's name, with ",required" after it if it must be set
//	doc          the meaning, in whole sentences
//	envDefault   the default, or
//	default      a description of it, where it depends on something
//	oneof        the keywords allowed, joined by commas and read in any letter case, or
//	min, max     the range allowed, or
//	allowed      a description of what is allowed; some types bring their own
//	alias        another name for the variable
//	secret       "true" if the value is never shown
//	section      the heading of this field and of those after it
//	except       on a group: one of its variables, which this holder does not have
//
// Only env is needed. A field may have any type that github.com/caarlos0/env reads,
// which includes an encoding.TextUnmarshaler. Its value is shown as package fmt prints
// it, with commas between the items of a slice or a map.
//
// An exported field that is a struct and has no env tag is a group of more settings.
// Providers share a variable by each holding the group that declares it.
//
// The env library converts every value. This package walks the structs itself, because the
// library has no aliases or ranges, and does not say which variable an error belongs to.
package setting

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Variable is one environment variable: what its field declares, and what the operator gave.
type Variable struct {
	Section, Name, Alias string
	Meaning, Allowed     string
	// Default is the value that applies if none is given. DefaultNote describes what
	// applies where there is no such value.
	Default, DefaultNote string
	// Keywords are the only values allowed, if there are any.
	Keywords         []string
	Secret, Required bool

	// Given is the operator's text, and GivenAs the name or alias that it came under.
	Given, GivenAs string
	// Problem is the first thing found wrong; any other would follow from it.
	Problem error

	group reflect.Type
	field reflect.StructField
	// targets has several fields if several structs hold the variable's group.
	targets []reflect.Value
}

// variablesOf lists the variables of a struct and of its groups.
func variablesOf(section string, group reflect.Value) ([]*Variable, error) {
	var all []*Variable
	for field, target := range group.Fields() {
		tag := field.Tag.Get
		section = cmp.Or(tag("section"), section)
		name, option, _ := strings.Cut(tag("env"), ",")
		switch {
		case name == "" && field.Type.Kind() == reflect.Struct && (field.IsExported() || field.Anonymous):
			if tag("envPrefix") != "" {
				return nil, fmt.Errorf("%s.%s has an envPrefix, but variables must be named in full", group.Type(), field.Name)
			}
			nested, err := variablesOf(section, target)
			if err != nil {
				return nil, err
			}
			all = append(all, slices.DeleteFunc(nested, func(v *Variable) bool { return v.Name == tag("except") })...)
			continue
		case name == "":
			continue
		case !field.IsExported():
			return nil, fmt.Errorf("%s.%s, the field of %s, is not exported", group.Type(), field.Name, name)
		case option != "" && option != "required":
			return nil, fmt.Errorf("%s has the option %q, but the only one is \"required\"", name, option)
		}
		for _, key := range []string{"envDefault", "min", "max"} {
			if tag(key) == "" {
				continue
			}
			if _, err := parseAs(field, tag(key)); err != nil {
				return nil, fmt.Errorf("the %s of %s, %q: %w", key, name, tag(key), err)
			}
		}
		v := &Variable{
			Section: section, Name: name, Alias: tag("alias"), Meaning: tag("doc"), Allowed: allowed(field),
			Default: tag("envDefault"), DefaultNote: cmp.Or(tag("default"), option),
			Secret: tag("secret") != "", Required: option != "",
			group: group.Type(), field: field, targets: []reflect.Value{target},
		}
		if tag("oneof") != "" {
			v.Keywords = strings.Split(tag("oneof"), ",")
		}
		all = append(all, v)
	}
	return all, nil
}

func allowed(field reflect.StructField) string {
	tag := field.Tag.Get
	var bounds string
	switch {
	case tag("min") != "" && tag("max") != "":
		bounds = fmt.Sprintf(", from %s to %s", tag("min"), tag("max"))
	case tag("min") != "":
		bounds = ", at least " + tag("min")
	case tag("max") != "":
		bounds = ", at most " + tag("max")
	}
	described := tag("allowed") + strings.ReplaceAll(tag("oneof"), ",", ", ")
	if field.Type.Kind() == reflect.Pointer {
		field.Type = field.Type.Elem()
	}
	byType := map[reflect.Type]string{
		reflect.TypeFor[bool]():          "true or false (also yes, no, on, off, 1, 0)",
		reflect.TypeFor[time.Duration](): "a duration such as 30s or 2m",
		reflect.TypeFor[Bytes]():         "a size such as 512Mi, 8Gi or 8G",
		reflect.TypeFor[MilliCPU]():      "cores such as 4 or 0.5, or thousandths such as 500m",
		reflect.TypeFor[netip.Addr]():    "one IPv4 or IPv6 address",
		reflect.TypeFor[LabelValue]():    "up to 63 letters, digits, hyphens, underscores and dots, with a letter or digit at each end",
		reflect.TypeFor[Path]():          "a path",
		reflect.TypeFor[ServerURL]():     "https://host:port, http://host:port or host:port",
	}
	switch zero := reflect.Zero(field.Type); {
	case described != "":
		return described
	case byType[field.Type] != "":
		return byType[field.Type] + bounds
	case zero.CanInt() || zero.CanUint():
		return "a whole number" + bounds
	case zero.CanFloat():
		return "a number" + bounds
	}
	return "any text"
}

// refuse keeps the first problem, without any token that a parser's error may quote.
func (v *Variable) refuse(err error) {
	if v.Problem != nil || err == nil {
		return
	}
	v.Problem = err
	if text := HideTokens(err.Error()); text != err.Error() {
		v.Problem = errors.New(text)
	}
}

// Missing reports whether the variable is required and has no value.
func (v *Variable) Missing() bool { return v.Required && v.Given == "" && v.Default == "" }

// Quoted returns the operator's text for a message, without what may be a secret.
func (v *Variable) Quoted() string {
	if v.Secret {
		return Hidden
	}
	return Quote(v.Given)
}

// Value returns the value in effect, written so that the variable would accept it,
// or Hidden. It is empty if there is none.
func (v *Variable) Value() string {
	set := slices.IndexFunc(v.targets, func(target reflect.Value) bool { return !target.IsZero() })
	switch {
	case set < 0 && v.Default == "":
		return ""
	case v.Secret:
		return Hidden
	}
	return HideTokens(hidePasswords(format(v.targets[max(set, 0)])))
}

func format(value reflect.Value) string {
	if value.CanAddr() {
		if stringer, ok := reflect.TypeAssert[fmt.Stringer](value.Addr()); ok {
			return stringer.String()
		}
	}
	var items []string
	switch value.Kind() {
	case reflect.Pointer:
		if !value.IsNil() {
			return format(value.Elem())
		}
	case reflect.Slice:
		for _, item := range value.Seq2() {
			items = append(items, format(item))
		}
	case reflect.Map:
		for key, item := range value.Seq2() {
			items = append(items, format(key)+"="+format(item))
		}
		slices.Sort(items)
	default:
		return fmt.Sprint(value.Interface())
	}
	return strings.Join(items, ",")
}

// Hidden is shown in place of a secret.
const Hidden = "(hidden)"

// tokenPattern matches a bootstrap token, and captures its public part.
const tokenPattern = `([a-z0-9]{6})\.[a-z0-9]{16}`

// Quote quotes a value for a message, without what may be a secret.
func Quote(value string) string {
	if looksLikeContent(value) {
		return fmt.Sprintf("(%d bytes, not shown)", len(value))
	}
	return fmt.Sprintf("%q", Redact(value))
}

// Redact cuts out passwords, queries and tokens.
func Redact(value string) string {
	if at := strings.LastIndex(value, "@"); at >= 0 && strings.Contains(value, ":") {
		value = "***" + value[at:]
	}
	if address, _, ok := strings.Cut(value, "?"); ok && strings.Contains(address, ":") {
		value = address + "?***"
	}
	if command, _, ok := strings.Cut(value, "--token"); ok { // pasted from `kubeadm join`
		value = command + "***"
	}
	return HideTokens(value)
}

// looksLikeContent spots a kubeconfig or a key, plain or in base64, given in place of its path.
func looksLikeContent(value string) bool {
	return strings.Contains(value, "\n") || strings.HasPrefix(value, "{") || strings.HasPrefix(value, "-----") ||
		len(value) > 255 && !strings.HasPrefix(value, "/")
}

// HideTokens masks bootstrap tokens, which may have been pasted into any variable.
func HideTokens(text string) string {
	return regexp.MustCompile(`(?i)\b`+tokenPattern+`\b`).ReplaceAllString(text, "$1.***")
}

// hidePasswords masks the user and password of each URL in the text.
func hidePasswords(text string) string {
	return regexp.MustCompile(`://[^/@]*@`).ReplaceAllString(text, "://***@")
}
