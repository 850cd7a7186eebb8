package static

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const node = "edge"

// web has a value of each of JSON's types, and a field that no release knows.
const web = `apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  hostNetwork: true
  future: null
  containers:
  - name: main
    image: web:1
    command:
    - |
      echo "<é😀>"
      exit
    ports: [{containerPort: 80}]
    resources: {limits: {cpu: 0.5}}
`

func mustParse(t *testing.T, content string) *manifest {
	t.Helper()
	m, err := parse([]byte(content), node)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// If this fails, an upgrade would restart every static pod, control planes included. Do not change the value.
func TestUIDIsTheSameInEveryRelease(t *testing.T) {
	if got := mustParse(t, web).pod.UID; got != "088fdbee0c286c849864734fbf094357" {
		t.Errorf("the UID is %s", got)
	}
}

func TestPodIsBoundToItsNode(t *testing.T) {
	pod := mustParse(t, web+"  tolerations: [{key: a}, {operator: Exists, effect: NoExecute, tolerationSeconds: 5}]\n").pod
	if pod.Name != "web-edge" || pod.Namespace != "default" || pod.Spec.NodeName != node {
		t.Errorf("the pod is %s/%s on %s", pod.Namespace, pod.Name, pod.Spec.NodeName)
	}
	if !podspec.IsStatic(pod) || pod.Annotations[podspec.HashAnnotation] != string(pod.UID) {
		t.Errorf("the pod %s has the annotations %v", pod.UID, pod.Annotations)
	}
	want := []v1.Toleration{{Key: "a"}, {Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}}
	if diff := cmp.Diff(want, pod.Spec.Tolerations); diff != "" {
		t.Error(diff)
	}
	if elsewhere, _ := parse([]byte(web), "other"); elsewhere.pod.UID == mustParse(t, web).pod.UID {
		t.Error("two nodes' pods have one UID")
	}
}

func TestSpellingsGiveOnePod(t *testing.T) {
	inUTF16 := func(order binary.ByteOrder) string {
		encoded, _ := binary.Append(nil, order, utf16.Encode([]rune("\ufeff"+web)))
		return string(encoded)
	}
	inJSON := "{\n\t" + `"spec": {"future": null, "hostNetwork": true, "containers": [{"resources": {"limits": {"cpu": 5e-1}}, "image": "web:1",
		"ports": [{"containerPort": 80.0}], "name": "main", "command": ["echo \"\u003c\u00e9😀>\"\nexit\n"]}]},
		"metadata": {"name": "web"}, "kind": "Pod", "apiVersion": "v1"}`
	want := mustParse(t, web).pod
	for name, test := range map[string]struct{ content, warning string }{
		"comments":             {content: "# The site.\n" + strings.Replace(web, "web:1", "'web:1' # pinned", 1)},
		"CRLF and a BOM":       {content: "\ufeff" + strings.ReplaceAll(web, "\n", "\r\n")},
		"UTF-16LE":             {content: inUTF16(binary.LittleEndian)},
		"UTF-16BE":             {content: inUTF16(binary.BigEndian)},
		"empty documents":      {content: "---\n# A template.\n---\n" + web + "---\n"},
		"JSON":                 {content: inJSON},
		"JSON with a BOM":      {content: "\ufeff" + inJSON},
		"JSON with surrogates": {content: strings.Replace(inJSON, "😀", `\ud83d\ude00`, 1)},
		"kubectl's dry run":    {content: strings.Replace(web, "metadata:", "status: {}\nmetadata:\n  creationTimestamp: null", 1)},
		"this node":            {content: web + "  nodeName: edge\n"},
		"another node":         {web + "  nodeName: other\n", "spec.nodeName"},
		"a key twice":          {strings.Replace(web, "    image:", "    image: web:0\n    image:", 1), `line 11: key "image" already set`},
		"a key twice in JSON":  {strings.Replace(inJSON, `"image"`, `"image": "web:0", "image"`, 1), `duplicate field "spec.containers[0].image"`},
		"kubectl get": {strings.Replace(web, "metadata:", `status: {phase: Failed}
metadata:
  uid: ../x
  deletionTimestamp: "2020-01-01T00:00:00Z"
  ownerReferences: [{kind: Node, name: edge}]
  annotations: {kubernetes.io/config.mirror: abc, kubernetes.io/config.hash: abc}`, 1), "metadata.uid"},
	} {
		t.Run(name, func(t *testing.T) {
			m := mustParse(t, test.content)
			if diff := cmp.Diff(want, m.pod); diff != "" {
				t.Error(diff)
			}
			others, found := strings.CutSuffix(summarize(m.warnings), "spec.future: unknown field")
			if !found || !strings.Contains(others, test.warning) || test.warning == "" && others != "" {
				t.Errorf("the warnings are %q", m.warnings)
			}
		})
	}
}

// The end-to-end tests compare most other rules with a real API server's.
func TestErrorsNameTheCause(t *testing.T) {
	container := func(fields string) string { return web + "    " + fields + "\n" }
	spec := func(fields string) string { return web + "  " + fields + "\n" }
	volume := func(source string) string { return spec("volumes: [{name: v, " + source + "}]") }
	metadata := func(fields string) string { return strings.Replace(web, "name: web", fields, 1) }
	const reference = ": Forbidden: a static pod may not refer to API objects"
	for _, test := range []struct{ content, want string }{
		{"# Nothing.\n", "it is empty"},
		{"hunter2", "it is not a Pod in YAML or JSON"},
		{"{\"a\": \"caf\xe9 in Latin-1\"}", "UTF-8"},
		{web + "\tports: []\n", "line 17"},
		{web + "---\n" + web, "2 YAML documents"},
		{strings.Replace(web, "Pod", "Deployment", 1), "kind must be Pod"},
		{"a: &a " + strings.Repeat("x", 100_000) + "\nb: [" + strings.Repeat("*a,", 50_000) + "]", "with its aliases expanded"},
		{spec("initContainers: [" + strings.Repeat("{},", maxValues) + "]"), "more than 20000 values"},
		{metadata("Name: web"), "metadata.name: Required value; metadata.Name: unknown field"},
		{metadata("name: ../web"), "metadata.name: Invalid value"},
		{metadata("name: " + strings.Repeat("x", 250)), "metadata.name: Invalid value"},
		{metadata("name: web\n  namespace: a/b"), "metadata.namespace: Invalid value"},
		{metadata("name: web\n  annotations: {container.apparmor.security.beta.kubernetes.io/main: strict}"), `main]: Unsupported value: "strict"`},
		{metadata("name: web\n  annotations: {container.apparmor.security.beta.kubernetes.io/other: unconfined}"), "other]: Not found"},
		{strings.Replace(web, "containers", "container", 1), "spec.containers: Required value; spec.container: unknown field"},
		{strings.Replace(web, "0.5", "2 cores", 1), "spec.containers[0].resources.limits[cpu]: must be a quantity"},
		{strings.Replace(web, "0.5", `"1e-999999999"`, 1), "limits[cpu]: must be a quantity"},
		{strings.Replace(web, "0.5", ".inf", 1), "limits[cpu]: must be a quantity"},
		{strings.Replace(web, "cpu", "cpus", 1), "limits[cpus]: Forbidden"},
		{container("env: [{name: A, value: a}, {name: PIN, value: 1234}]"), "spec.containers[0].env[1].value: must be a string"},
		{container("env: [{name: PASSWORD=hunter2}]"), "env[0].name: Invalid value"},
		{container("args: hunter2"), "args: must be a list"},
		{container("livenessProbe: {exec: {command: [a]}, grpc: {port: 1}}"), "livenessProbe: Forbidden: may have only one of"},
		{container("restartPolicy: Sometimes"), "containers[0].restartPolicy: Unsupported value"},
		{container("restartPolicy: Never\n    restartPolicyRules: [{action: Restart}]"), "restartPolicyRules[0].exitCodes: Required"},
		{spec("hostnameOverride: a/b"), "spec.hostnameOverride: Invalid value"},
		{spec("ephemeralContainers: [{name: debug, image: a}]"), "spec.ephemeralContainers: Forbidden"},
		{spec("schedulingGates: [{name: a}]"), "spec.schedulingGates: Forbidden"},
		{volume("emptyDir: {}, hostPath: {path: /a}"), "spec.volumes[0]: Forbidden: may have only one of"},
		{spec("runtimeClassName: ../a"), "spec.runtimeClassName: Invalid value"},
		{volume("image: {}"), "image.reference: Required"},
		{volume("image: {reference: a, pullPolicy: always}"), "image.pullPolicy: Unsupported value"},
		{container("env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: a, key: A}}}]"), "fileKeyRef.volumeName: Invalid value"},
		{container("env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: ../a, key: A}}}]"), "fileKeyRef.path: Invalid value"},
		{container("env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: a, key: A=hunter2}}}]"), "fileKeyRef.key: Invalid value"},
		{volume("downwardAPI: {items: [{path: ..data, fieldRef: {fieldPath: metadata.name}}]}"), "items[0].path: Invalid value"},

		{spec("serviceAccountName: a"), "spec.serviceAccountName" + reference},
		{spec("serviceAccount: a"), "spec.serviceAccount" + reference},
		{spec("imagePullSecrets: [{name: a}]"), "spec.imagePullSecrets" + reference},
		{spec("resourceClaims: [{name: a}]"), "spec.resourceClaims" + reference},
		{spec("initContainers: [{name: a, image: a, envFrom: [{secretRef: {name: a}}]}]"), "spec.initContainers[0].envFrom" + reference},
		{container("env: [{name: A, valueFrom: {secretKeyRef: {name: a, key: a}}}]"), "secretKeyRef" + reference},
		{container("env: [{name: A, valueFrom: {configMapKeyRef: {name: a, key: a}}}]"), "configMapKeyRef" + reference},
		{volume("configMap: {name: a}"), "volumes[0].configMap" + reference},
		{volume("secret: {secretName: a}"), "volumes[0].secret" + reference},
		{volume("persistentVolumeClaim: {claimName: a}"), "volumes[0].persistentVolumeClaim" + reference},
		{volume("ephemeral: {}"), "volumes[0].ephemeral" + reference},
		{volume("projected: {sources: [{serviceAccountToken: {path: a}}]}"), "sources[0].serviceAccountToken" + reference},
		{volume("projected: {sources: [{secret: {name: a}}]}"), "sources[0].secret" + reference},
		{volume("projected: {sources: [{configMap: {name: a}}]}"), "sources[0].configMap" + reference},
	} {
		_, err := parse([]byte(test.content), node)
		if got := fmt.Sprint(err); !strings.Contains(got, test.want) || strings.Contains(got, "hunter2") {
			t.Errorf("want an error with %q and no password, got %s", test.want, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(web))
	f.Add([]byte(`{"apiVersion": "v1", "kind": "Pod", "a": [-0.0, 1e18, 4611686018427387904.0], "metadata": {"name": "a"},
		"spec": {"containers": [{"name": "a", "image": "a"}]}}`))
	samples, _ := filepath.Glob("testdata/*.yaml")
	for _, path := range samples {
		content, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(content)
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		m, err := parse(content, node)
		if err != nil {
			return
		}
		// The next agent must find the same pod in what this one keeps.
		if diff := cmp.Diff(m.pod, mustParse(t, string(m.json)).pod); diff != "" {
			t.Error(diff)
		}
		names := []string{m.pod.Namespace, m.pod.Name, string(m.pod.UID)}
		for _, c := range podspec.Containers(m.pod) {
			names = append(names, c.Name)
		}
		for _, volume := range m.pod.Spec.Volumes {
			names = append(names, volume.Name)
		}
		for _, name := range names {
			if !filepath.IsLocal(name) || name != filepath.Base(name) || name == "." {
				t.Errorf("%q is not fit to name a folder", name)
			}
		}
	})
}
