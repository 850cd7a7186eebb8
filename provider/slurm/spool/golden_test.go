package spool

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// fill sets every field of our own types. Kubernetes keeps the JSON of its types stable itself.
func fill(value reflect.Value) {
	switch kind := value.Kind(); {
	case value.Type() == reflect.TypeFor[time.Time]():
		value.Set(reflect.ValueOf(time.Unix(1, 2).UTC()))
	case kind == reflect.Struct && !strings.HasPrefix(value.Type().PkgPath(), "k8s.io/"):
		for _, field := range value.Fields() {
			fill(field)
		}
	case kind == reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		fill(value.Elem())
	case kind == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		fill(value.Index(0))
	case kind == reflect.Map:
		key, element := reflect.New(value.Type().Key()).Elem(), reflect.New(value.Type().Elem()).Elem()
		fill(key)
		fill(element)
		value.Set(reflect.MakeMap(value.Type()))
		value.SetMapIndex(key, element)
	case kind == reflect.String:
		value.SetString("text")
	case kind == reflect.Bool:
		value.SetBool(true)
	case value.CanInt():
		value.SetInt(1)
	case value.CanUint():
		value.SetUint(1)
	}
}

func filled[T any]() *T {
	value := new(T)
	fill(reflect.ValueOf(value).Elem())
	return value
}

// Running jobs read and write what the golden file says. Fields may be added to it, and none changed.
func TestFilesAreThoseOfEarlierJobs(t *testing.T) {
	d := open(t)
	job := d.Job("uid")
	must(t, job.WriteManifest(filled[Manifest]()))
	must(t, job.WriteReport(filled[Report]()))
	must(t, d.WriteAgent([]string{"login:1"}))
	_, err := job.Claim("42")
	must(t, err)

	var got bytes.Buffer
	fmt.Fprintln(&got, CauseStop, CauseDeadline, CauseTimeLimit, CauseSignal, CauseUnsupported, CauseBroken)
	for _, path := range []string{d.Images(), job.Logs(), job.Output(), job.path(claimFile), d.path(agentFile), job.path(manifestFile), job.path(reportFile)} {
		fmt.Fprintln(&got, strings.TrimPrefix(path, filepath.Dir(string(d))+"/"))
		if data, err := os.ReadFile(path); err == nil {
			must(t, json.Indent(&got, append(bytes.TrimSpace(data), '\n'), "", "  "))
		}
	}
	want, err := os.ReadFile("testdata/folder.golden")
	must(t, err)
	if diff := cmp.Diff(string(want), got.String()); diff != "" {
		t.Errorf("testdata/folder.golden (-want +got):\n%s", diff)
	}

	manifest, err := job.ReadManifest()
	must(t, err)
	report, err := job.ReadReport()
	must(t, err)
	if diff := cmp.Diff(filled[Manifest](), manifest) + cmp.Diff(filled[Report](), report); diff != "" {
		t.Errorf("what was read back (-want +got):\n%s", diff)
	}
}
