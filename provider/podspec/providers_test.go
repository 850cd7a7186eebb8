package podspec_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster"
	"github.com/vkubelet/vkubelet/provider/plugin"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/setting"
)

func TestClusterNeedsHostAccessWhereTheTableSaysSo(t *testing.T) {
	remote := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(remote.Close)
	refusedWith := func(hostAccess bool) sets.Set[string] {
		var settings cluster.Settings
		environ := map[string]string{"VKUBELET_REMOTE_KUBECONFIG": "/unread", "VKUBELET_REMOTE_ALLOW_HOST_ACCESS": strconv.FormatBool(hostAccess)}
		if err := setting.Parse(environ, &settings); err != nil {
			t.Fatal(err)
		}
		load := func(string) (*rest.Config, error) { return &rest.Config{Host: remote.URL}, nil }
		settings.Complete(provider.AgentSettings{LoadKubeconfig: load}, setting.NewLoader(environ))
		return refusedFields(t, &settings)
	}
	wantAgreement(t, podspec.ClusterProvider(), "[host access]", refusedWith(false).Difference(refusedWith(true)))
}

func TestPluginRefusesByDialectWhereTheTableSaysSo(t *testing.T) {
	refusedBy := func(dialect plugin.Dialect) sets.Set[string] {
		var settings plugin.Settings
		if err := setting.Parse(map[string]string{"VKUBELET_PLUGIN_URL": "unix://" + t.TempDir() + "/plugin.sock"}, &settings); err != nil {
			t.Fatal(err)
		}
		settings.Dialect = dialect
		return refusedFields(t, &settings)
	}
	refused := refusedBy(plugin.Slurm).Union(refusedBy(plugin.Kubernetes)).Difference(refusedBy(plugin.Plain))
	// A dialect decides in which form these are sent, and Check refuses none of them for it.
	refused.Insert("containers.command", "containers.env", "containers.resources.requests", "containers.resources.limits",
		"containers.volumeMounts", "volumes.configMap")
	wantAgreement(t, podspec.PluginProvider(), "[by dialect]", refused)
}

// wantAgreement fails unless each field has a row with the note, and each such row has one of the fields.
func wantAgreement(t *testing.T, support podspec.Support, note string, fields sets.Set[string]) {
	t.Helper()
	rows := support.RowsNoting(func(text string) bool { return strings.Contains(text, note) })
	unexplained, unused := fields.Clone(), sets.New[string]()
	for _, row := range rows {
		unused.Insert(row)
	}
	for path, row := range rows {
		for field := range fields {
			if strings.HasPrefix(path+".", field+".") {
				unexplained.Delete(field)
				unused.Delete(row)
			}
		}
	}
	if len(unexplained)+len(unused) > 0 {
		t.Errorf("the table lacks %s for the fields %v, and has it needlessly in the rows %v", note, sets.List(unexplained), sets.List(unused))
	}
}

// refusedFields returns those that the provider refuses in pods which set every field, named as for Supports.
func refusedFields(t *testing.T, settings provider.Settings) sets.Set[string] {
	t.Helper()
	backend, err := settings.Open(t.Context(), provider.Host{NodeName: "node", StateDir: t.TempDir(), Log: slog.New(slog.DiscardHandler), Observer: noObserver{}})
	if err != nil {
		t.Fatal(err)
	}
	// Run frees what Open started, and the test's context has ended by then.
	t.Cleanup(func() { _ = backend.Run(t.Context()) })
	fields := sets.New[string]()
	for text, flag := range map[string]bool{"Unconfined": true, "Localhost": false} {
		var pod v1.Pod
		fill(reflect.ValueOf(&pod.Spec).Elem(), text, flag)
		pod.Spec.InitContainers, pod.Spec.EphemeralContainers = nil, nil
		for _, match := range regexp.MustCompile(`spec\.(\S+): `).FindAllStringSubmatch(fmt.Sprint(backend.Check(&pod)), -1) {
			fields.Insert(strings.ReplaceAll(match[1], "[0]", ""))
		}
	}
	return fields
}

// fill gives a value to every field inside another, and one item to every list.
func fill(value reflect.Value, text string, flag bool) {
	switch kind := value.Kind(); {
	case !value.CanSet():
	case kind == reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		fill(value.Elem(), text, flag)
	case kind == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		fill(value.Index(0), text, flag)
	case kind == reflect.Struct:
		for _, inner := range value.Fields() {
			fill(inner, text, flag)
		}
	case kind == reflect.String:
		value.SetString(text)
	case kind == reflect.Bool:
		value.SetBool(flag)
	case value.CanInt():
		value.SetInt(1)
	}
}

type noObserver struct{}

func (noObserver) PodChanged(types.UID) {}
func (noObserver) NodeChanged()         {}
func (noObserver) Event(provider.Event) {}
