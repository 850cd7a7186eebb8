package static

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"unicode/utf8"

	"go.yaml.in/yaml/v2"
	"k8s.io/apimachinery/pkg/types"
	kjson "sigs.k8s.io/json"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// document is a manifest as its author wrote it, in JSON's terms. It has no Go type, since
// a pod's UID must not depend on the fields that this release happens to know.
type document = map[string]any

// decodeDocument reads JSON or YAML. The warnings are about keys that occur twice.
func decodeDocument(content []byte) (doc document, warnings []string, err error) {
	// YAML lacks some of JSON's escapes, so it cannot stand in for JSON. But its parser
	// refuses text that is not Unicode, which JSON's would alter in silence.
	if !json.Valid(content) || !utf8.Valid(content) {
		if content, warnings, err = yamlToJSON(content); err != nil {
			return nil, nil, err
		}
	}
	var value any
	duplicates, err := kjson.UnmarshalStrict(content, &value, kjson.DisallowDuplicateFields)
	if err != nil {
		return nil, nil, err
	}
	for _, duplicate := range duplicates {
		warnings = append(warnings, duplicate.Error()+": the last value counts")
	}
	doc, ok := value.(document)
	if !ok {
		return nil, nil, errors.New("it is not a Pod in YAML or JSON")
	}
	return doc, warnings, nil
}

func yamlToJSON(content []byte) (converted []byte, warnings []string, err error) {
	values, err := yamlDocuments(content, false)
	switch {
	case err != nil:
		return nil, nil, errors.New(summarize([]string{err.Error()}))
	case len(values) == 0:
		return nil, nil, errors.New("it is empty")
	case len(values) > 1:
		return nil, nil, fmt.Errorf("it holds %d YAML documents: give each pod a file of its own", len(values))
	}
	_, err = yamlDocuments(content, true)
	if duplicates, ok := errors.AsType[*yaml.TypeError](err); ok {
		for _, duplicate := range duplicates.Errors {
			warnings = append(warnings, duplicate+": the last value counts")
		}
	}
	budget := maxManifestSize
	value := withStringKeys(values[0], &budget)
	if budget < 0 {
		return nil, nil, fmt.Errorf("with its aliases expanded, %w", errTooLarge)
	}
	converted, err = json.Marshal(value)
	return converted, warnings, err
}

// yamlDocuments leaves out the empty ones, which a leading or trailing --- makes.
func yamlDocuments(content []byte, strict bool) ([]any, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	decoder.SetStrict(strict)
	var values []any
	for {
		var value any
		if err := decoder.Decode(&value); errors.Is(err, io.EOF) {
			return values, nil
		} else if err != nil {
			return nil, err
		}
		if value != nil {
			values = append(values, value)
		}
	}
}

// withStringKeys converts YAML's maps to JSON's, and takes the value's size from budget.
// The size matters since aliases can repeat a long text without limit.
func withStringKeys(value any, budget *int) any {
	if *budget--; *budget < 0 {
		return nil
	}
	switch value := value.(type) {
	case map[any]any:
		converted := make(document, len(value))
		for key, item := range value {
			converted[fmt.Sprint(withStringKeys(key, budget))] = withStringKeys(item, budget)
		}
		return converted
	case []any:
		converted := make([]any, len(value))
		for i, item := range value {
			converted[i] = withStringKeys(item, budget)
		}
		return converted
	case string:
		*budget -= len(value)
	case float64:
		// JSON has no such numbers. As text, they get an error that names their field.
		if math.IsInf(value, 0) || math.IsNaN(value) {
			return fmt.Sprint(value)
		}
	}
	return value
}

// uidOf must give the same result in every release, or an upgrade would restart every static pod.
func uidOf(doc document, nodeName string) types.UID {
	hash := sha256.New()
	writeCanonical(hash, nodeName)
	writeCanonical(hash, doc)
	return types.UID(hex.EncodeToString(hash.Sum(nil))[:podspec.StaticUIDLength])
}

// writeCanonical has an encoding of its own, because encoding/json's escapes have changed between releases of Go.
func writeCanonical(w io.Writer, value any) {
	switch value := value.(type) {
	case document:
		fmt.Fprintf(w, "m%d:", len(value))
		for _, key := range sortedKeys(value) {
			writeCanonical(w, key)
			writeCanonical(w, value[key])
		}
	case []any:
		fmt.Fprintf(w, "l%d:", len(value))
		for _, item := range value {
			writeCanonical(w, item)
		}
	case string:
		fmt.Fprintf(w, "s%d:%s", len(value), value)
	case int64:
		fmt.Fprintf(w, "n%d;", value)
	case float64:
		if value == 0 {
			value = math.Abs(value) // JSON's -0.0 is read back as the integer 0.
		}
		fmt.Fprintf(w, "n%s;", strconv.FormatFloat(value, 'f', -1, 64))
	case bool:
		fmt.Fprintf(w, "b%t;", value)
	default:
		fmt.Fprint(w, "null;")
	}
}
