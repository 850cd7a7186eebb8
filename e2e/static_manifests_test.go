package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/agent/pods/static"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The agent has its own code for the defaults and the validation of static pods. These tests hold it to a real API server's.

const sampleManifests = "../agent/pods/static/testdata"

func TestStaticPodsGetTheAPIServersDefaults(t *testing.T) {
	t.Parallel()
	compare := func(t *testing.T, dir string, count int) {
		for path, manifest := range readManifests(t, dir, count) {
			ours, ourErr := asStaticPod(t, manifest)
			theirs, theirErr := dryRunCreate(t, manifest)
			expect.NoError(t, errors.Join(ourErr, theirErr))
			if diff := diffDefaults(theirs, ours); diff != "" {
				t.Errorf("%s (-API server +ours):\n%s", path, diff)
			}
		}
	}
	t.Run("samples", func(t *testing.T) { compare(t, sampleManifests, 2) })
	t.Run("kubeadm", func(t *testing.T) { compare(t, writeKubeadmManifests(t), 4) })
}

// Each field of the samples is in turn left out, or given values that are wrong for most fields.
func TestStaticPodsAreRefusedAsByTheAPIServer(t *testing.T) {
	t.Parallel()
	accepted, refused := 0, 0
	for _, manifest := range readManifests(t, sampleManifests, 2) {
		mutate(manifest["spec"], "spec", func(change string) {
			// The API server's verdict on a class depends on the cluster.
			if strings.HasPrefix(change, "spec.priorityClassName") {
				return
			}
			ours, ourErr := asStaticPod(t, manifest)
			theirs, theirErr := dryRunCreate(t, manifest)
			switch {
			case ourErr != nil && (apierrors.IsInvalid(theirErr) || apierrors.IsBadRequest(theirErr)):
				refused++
			case ourErr != nil && strings.Contains(ourErr.Error(), "sources[0].downwardAPI: Required"):
				// Only the kubelet refuses a projection with no source.
			case ourErr != nil || theirErr != nil:
				t.Errorf("%s:\nthe API server says: %v\nwe say: %v", change, theirErr, ourErr)
			default:
				accepted++
				if diff := diffDefaults(theirs, ours); diff != "" {
					t.Errorf("%s (-API server +ours):\n%s", change, diff)
				}
			}
		})
	}
	t.Logf("both accepted %d manifests and refused %d", accepted, refused)
	if accepted < 100 || refused < 100 {
		t.Error("too few manifests were compared")
	}
}

// mutate calls try after each of many changes inside value, and undoes the change afterwards.
func mutate(value any, path string, try func(change string)) {
	switch value := value.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			original, path := value[key], path+"."+key
			delete(value, key)
			try(path + " left out")
			for _, value[key] = range wrongValues(original) {
				try(fmt.Sprintf("%s = %v", path, value[key]))
			}
			value[key] = original
			mutate(original, path, try)
		}
	case []any:
		for i, original := range value {
			path := fmt.Sprintf("%s[%d]", path, i)
			for _, value[i] = range wrongValues(original) {
				try(fmt.Sprintf("%s = %v", path, value[i]))
			}
			value[i] = original
			mutate(original, path, try)
		}
	}
}

func wrongValues(original any) []any {
	switch original := original.(type) {
	case string:
		return []any{"a/../b", "/a", "other"}
	case float64:
		return []any{-1, 0, 70000}
	case bool:
		return []any{!original}
	case []any:
		return []any{append(slices.Clone(original), original[0])}
	}
	return nil
}

func readManifests(t *testing.T, dir string, count int) map[string]map[string]any {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(dir, "*.yaml"))
	expect.Equal(t, "the number of manifests", len(paths), count)
	manifests := map[string]map[string]any{}
	for _, path := range paths {
		content, err := os.ReadFile(path)
		var manifest map[string]any
		expect.NoError(t, errors.Join(err, yaml.Unmarshal(content, &manifest)))
		manifests[path] = manifest
	}
	return manifests
}

// asStaticPod takes a warning for an error too.
func asStaticPod(t *testing.T, manifest map[string]any) (*v1.Pod, error) {
	content, err := yaml.Marshal(manifest)
	path := filepath.Join(t.TempDir(), "pod.yaml")
	expect.NoError(t, errors.Join(err, os.WriteFile(path, content, 0o600)))
	pods, problems := static.Check(path, "edge")
	if len(problems) > 0 {
		return nil, errors.Join(problems...)
	}
	return pods[0], nil
}

// dryRunCreate sends the manifest as a mirror pod, to which admission adds no service account.
func dryRunCreate(t *testing.T, manifest map[string]any) (*v1.Pod, error) {
	mirror := &unstructured.Unstructured{}
	content, err := json.Marshal(manifest)
	expect.NoError(t, errors.Join(err, mirror.UnmarshalJSON(content)))
	mirror.SetAnnotations(map[string]string{v1.MirrorPodAnnotationKey: "hash"})
	mirror.SetNamespace("kube-system")
	expect.NoError(t, unstructured.SetNestedField(mirror.Object, "edge", "spec", "nodeName"))
	content, err = mirror.MarshalJSON()
	expect.NoError(t, err)

	pod := &v1.Pod{}
	return pod, harness.Suite.Cluster.Client.CoreV1().RESTClient().Post().Namespace("kube-system").Resource("pods").
		Param("dryRun", "All").SetHeader("Content-Type", "application/json").WarningHandler(rest.NoWarnings{}).
		Body(content).Do(t.Context()).Into(pod)
}

// diffDefaults leaves out what admission or the node adds for the control plane alone.
func diffDefaults(theirs, ours *v1.Pod) string {
	trimmed := func(pod *v1.Pod) v1.Pod {
		result := v1.Pod{Spec: pod.Spec, Status: pod.Status}
		result.Generation = pod.Generation
		result.Spec.Tolerations = nil
		result.Spec.PreemptionPolicy = nil
		return result
	}
	return cmp.Diff(trimmed(theirs), trimmed(ours), cmpopts.EquateEmpty())
}

// writeKubeadmManifests returns a folder with the control plane's. A dry run writes nowhere else.
func writeKubeadmManifests(t *testing.T) string {
	kubeadm := filepath.Join(filepath.Dir(harness.Suite.Tools.Kubectl), "kubeadm")
	if _, err := os.Stat(kubeadm); err != nil {
		t.Skip("a control plane that is built from source has no kubeadm")
	}
	dir := t.TempDir()
	version := strings.TrimSpace(harness.Succeed(t, exec.Command(kubeadm, "version", "--output=short")))
	config := filepath.Join(dir, "config")
	expect.NoError(t, os.WriteFile(config, fmt.Appendf(nil, `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {name: edge, criSocket: "unix://%s/none"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
`, dir, version), 0o600))
	for _, phase := range [][]string{{"control-plane", "all"}, {"etcd", "local"}} {
		cmd := exec.Command(kubeadm, "init", "phase", phase[0], phase[1], "--dry-run", "--config", config)
		cmd.Env = []string{"KUBEADM_INIT_DRYRUN_DIR=" + dir}
		harness.Succeed(t, cmd)
	}
	return dir
}
