package podspec

import (
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
)

// podSchema joins the API types with the table. It is built at the first use, and never changes.
var podSchema = sync.OnceValue(func() *specField { return buildSchema(reflect.TypeFor[v1.PodSpec](), table()) })

// specField is one field of the API types, at one place in a pod's spec.
type specField struct {
	// name is the one in JSON. It is empty for a struct that JSON inlines.
	name string
	// path is how Supports names the field.
	path string
	// index is the field's place in its Go struct.
	index int
	// isUnion is set if a valid value has exactly one of the structs inside.
	isUnion bool
	rule
	inside []*specField
}

// rule is what the table says of one field. Its row is nil if the table lacks the field.
type rule struct {
	row *row
	// whole is set if the row also covers all that is inside the field.
	whole bool
	// neutral is the value that asks for nothing, if the row gives one.
	neutral string
}

// parseRules returns the rules of a section's rows by the fields' dotted names.
func parseRules(rows []row) map[string]rule {
	rules := map[string]rule{}
	spaced := strings.NewReplacer("{*}", "*", "{", " { ", "}", " } ")
	for i := range rows {
		var parents []string
		var last string
		for word := range strings.FieldsSeq(spaced.Replace(rows[i].fields)) {
			switch word {
			case "{":
				parents = append(parents, last)
			case "}":
				parents = parents[:len(parents)-1]
			default:
				r := rule{row: &rows[i]}
				word, r.whole = strings.CutSuffix(word, "*")
				last, r.neutral, _ = strings.Cut(word, "!=")
				rules[strings.Join(append(parents, last), ".")] = r
			}
		}
	}
	return rules
}

// schemaBuilder holds the rules for each type that begins a section.
type schemaBuilder map[reflect.Type]map[string]rule

func buildSchema(spec reflect.Type, sections []section) *specField {
	b := schemaBuilder{}
	for _, s := range sections {
		rules := parseRules(s.rows)
		for _, t := range s.types {
			b[t] = rules
		}
	}
	return &specField{inside: b.fieldsOf(spec, "", nil, "")}
}

// fieldsOf describes the fields of a type that is found at path in the spec, and at key in the current section.
func (b schemaBuilder) fieldsOf(t reflect.Type, path string, rules map[string]rule, key string) (fields []*specField) {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	// A type that has its own encoding, such as a quantity, is one value.
	if t.Kind() != reflect.Struct || reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()) {
		return nil
	}
	if own, begins := b[t]; begins {
		rules, key = own, ""
	}
	unions := []reflect.Type{
		reflect.TypeFor[v1.VolumeSource](), reflect.TypeFor[[]v1.VolumeProjection](), reflect.TypeFor[[]v1.DownwardAPIVolumeFile](),
		reflect.TypeFor[*v1.EnvVarSource](), reflect.TypeFor[[]v1.EnvFromSource](),
		reflect.TypeFor[v1.ProbeHandler](), reflect.TypeFor[*v1.LifecycleHandler](),
	}
	for declared := range t.Fields() {
		f := &specField{name: jsonName(declared), index: declared.Index[0]}
		f.isUnion = slices.Contains(unions, declared.Type)
		f.path = dotted(path, f.name)
		if f.name != "" {
			f.rule = rules[dotted(key, f.name)]
		}
		if !f.whole {
			// One name serves for the fields of all three kinds of container.
			inner := f.path
			if inner == "initContainers" || inner == "ephemeralContainers" {
				inner = "containers"
			}
			f.inside = b.fieldsOf(declared.Type, inner, rules, dotted(key, f.name))
		}
		fields = append(fields, f)
	}
	return fields
}

func jsonName(declared reflect.StructField) string {
	name, _, _ := strings.Cut(declared.Tag.Get("json"), ",")
	return name
}

func dotted(parent, name string) string {
	if parent == "" || name == "" {
		return parent + name
	}
	return parent + "." + name
}

// isSet reports whether the field's value asks for anything.
func (f *specField) isSet(value reflect.Value) bool {
	if value.Kind() == reflect.Slice || value.Kind() == reflect.Map {
		return value.Len() > 0
	}
	if value.IsZero() {
		return false
	}
	switch value = reflect.Indirect(value); {
	case f.neutral != "" && value.Kind() == reflect.String:
		return value.String() != f.neutral
	case f.neutral != "":
		return strconv.FormatBool(value.Bool()) != f.neutral
	case f.row != nil && value.Kind() == reflect.Bool:
		return value.Bool()
	}
	return true
}
