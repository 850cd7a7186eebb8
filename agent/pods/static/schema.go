package static

import (
	"encoding/json"
	"reflect"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// maxValues bounds the memory that a pod takes, as the three bytes "{}," can stand for a whole container.
const maxValues = 20_000

// plausibleQuantity bounds a quantity's length and exponent, since arithmetic on 1e999999999 does not end.
var plausibleQuantity = regexp.MustCompile(`^"? *[-+]?[0-9.]{1,40}([a-zA-Z]{0,2}|[eE][-+]?[0-9]{1,2}) *"?$`)

// schemaCheck compares a document with a Go type. A JSON decoder would stop at the first
// error, and name neither a list's index nor the field of a bad quantity.
type schemaCheck struct {
	errors, unknown []string
	values          int
}

func (c *schemaCheck) check(value any, t reflect.Type, path *field.Path) {
	if c.values++; c.values > maxValues {
		return
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	object, isObject := value.(document)
	items, isList := value.([]any)
	switch {
	case value == nil:
	case isObject && t.Kind() == reflect.Struct && !reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()):
		for _, key := range sortedKeys(object) {
			if fieldType := typeOfField(t, key); fieldType != nil {
				c.check(object[key], fieldType, path.Child(key))
			} else {
				c.unknown = append(c.unknown, path.Child(key).String()+": unknown field")
			}
		}
	case isObject && t.Kind() == reflect.Map:
		for _, key := range sortedKeys(object) {
			c.check(object[key], t.Elem(), path.Key(key))
		}
	case isList && t.Kind() == reflect.Slice:
		for i, item := range items {
			c.check(item, t.Elem(), path.Index(i))
		}
	case !fits(value, t):
		// The value is left out, as it may be a password.
		c.errors = append(c.errors, path.String()+": must be "+describe(t))
	}
}

// typeOfField returns nil if the struct has no field of that name in JSON.
func typeOfField(t reflect.Type, key string) reflect.Type {
	for declared := range t.Fields() {
		name, _, _ := strings.Cut(declared.Tag.Get("json"), ",")
		if name == "" && declared.Anonymous {
			if inner := typeOfField(declared.Type, key); inner != nil {
				return inner
			}
		} else if name == key {
			return declared.Type
		}
	}
	return nil
}

func fits(value any, t reflect.Type) bool {
	text, err := json.Marshal(value)
	if err != nil || t == reflect.TypeFor[resource.Quantity]() && !plausibleQuantity.Match(text) {
		return false
	}
	return json.Unmarshal(text, reflect.New(t).Interface()) == nil
}

func describe(t reflect.Type) string {
	switch t {
	case reflect.TypeFor[resource.Quantity]():
		return "a quantity, such as 250m or 64Mi"
	case reflect.TypeFor[intstr.IntOrString]():
		return "a whole number or a name"
	}
	switch t.Kind() {
	case reflect.String:
		return "a string (a number, true, false, yes or no needs quotes)"
	case reflect.Bool:
		return "true or false, without quotes"
	case reflect.Int32, reflect.Int64:
		return "a whole number that fits " + t.Kind().String() + ", without quotes"
	case reflect.Slice:
		return "a list"
	}
	return "a map of keys and values"
}
