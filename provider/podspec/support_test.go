package podspec

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/provider"
)

func podOf(t *testing.T, spec string) *v1.Pod {
	t.Helper()
	var pod v1.Pod
	if err := yaml.UnmarshalStrict([]byte(spec), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return &pod
}

// refusedPaths gives the fields of a rejection, without "spec.".
func refusedPaths(t *testing.T, err error) string {
	t.Helper()
	if err == nil {
		return ""
	}
	rejection, ok := errors.AsType[*provider.Rejection](err)
	if !ok || rejection.Reason != provider.ReasonUnsupportedField || rejection.Local {
		t.Fatalf("got %#v, want UnsupportedField on every node", err)
	}
	var paths []string
	for _, part := range strings.Split("; "+rejection.Message, "; spec.")[1:] {
		path, _, _ := strings.Cut(part, ": ")
		paths = append(paths, path)
	}
	return strings.Join(paths, " ")
}

// defaulted is what the API server makes of the least that a user can write, without a token.
const defaulted = `
automountServiceAccountToken: false
containers:
- {name: main, image: busybox, imagePullPolicy: Always, resources: {}, terminationMessagePath: /dev/termination-log, terminationMessagePolicy: File}
dnsPolicy: ClusterFirst
enableServiceLinks: true
nodeName: virtual-kubelet
preemptionPolicy: PreemptLowerPriority
priority: 0
restartPolicy: Always
schedulerName: default-scheduler
securityContext: {}
serviceAccount: default
serviceAccountName: default
terminationGracePeriodSeconds: 30
tolerations: [{key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}]`

func TestCheck(t *testing.T) {
	const withToken = "{volumes: [{projected: {sources: [{serviceAccountToken: {path: token}}, {configMap: {items: [{key: k}]}}]}}], " +
		"containers: [{volumeMounts: [{name: v, readOnly: true}]}]}"
	for name, c := range map[string]struct {
		support    Support
		spec, want string
	}{
		"the defaults need no name":        {Support{}, defaulted, ""},
		"values that ask for nothing":      {Support{}, "{hostUsers: true, hostAliases: [], containers: [{securityContext: {privileged: false, procMount: Default}}]}", ""},
		"false and zero can ask for much":  {Support{}, "{hostUsers: false, securityContext: {runAsUser: 0}}", "securityContext.runAsUser hostUsers"},
		"a token is a volume":              {Supervised(), withToken, "volumes[0].projected containers[0].volumeMounts"},
		"the token's two names":            {Supports("volumes.projected", "containers.volumeMounts"), withToken, ""},
		"a name covers those around it":    {Supports("volumes.hostPath.path"), "volumes: [{hostPath: {path: /, type: File}}]", "volumes[0].hostPath.type"},
		"and most of those inside it":      {Supports("volumes"), "volumes: [{emptyDir: {medium: Memory, mode: 1}}, {nfs: {}}]", "volumes[0].emptyDir.mode volumes[1].nfs"},
		"the others have their own names":  {Supports("volumes.nfs", "containers.volumeDevices"), "{volumes: [{nfs: {server: s}}], containers: [{volumeDevices: [{name: d}]}]}", ""},
		"init containers need their name":  {Supports("containers.tty"), "initContainers: [{tty: true}]", "initContainers"},
		"and have the others' fields":      {Supports("initContainers", "containers.tty"), "initContainers: [{tty: true, stdin: true}]", "initContainers[0].stdin"},
		"a field of ephemeral ones alone":  {Supervised().With("containers.targetContainerName"), "ephemeralContainers: [{targetContainerName: a, tty: true}]", "ephemeralContainers[0].tty"},
		"two security contexts, two names": {Supports("securityContext"), "{securityContext: {runAsUser: 1}, containers: [{securityContext: {runAsUser: 1}}]}", "containers[0].securityContext.runAsUser"},
		"a hook is checked as a probe is":  {ContainerProvider(), "containers: [{lifecycle: {preStop: {httpGet: {protocol: HTTP2}}}}]", "containers[0].lifecycle.preStop.httpGet.protocol"},
		"one value of a field":             {ProcessProvider(), "containers: [{restartPolicyRules: [{action: Restart}, {action: RestartAllContainers}]}]", "containers[0].restartPolicyRules[1].action"},
		"what is not applied is not read":  {PluginProvider(), "ephemeralContainers: [{volumeDevices: [{name: d}]}]", ""},
		"kinds of a newer API": {
			ClusterProvider(), "{volumes: [{name: v}], containers: [{livenessProbe: {periodSeconds: 1}, lifecycle: {postStart: {}}}]}",
			"volumes[0] containers[0].livenessProbe containers[0].lifecycle.postStart",
		},
	} {
		if got := refusedPaths(t, c.support.Check(podOf(t, c.spec))); got != c.want {
			t.Errorf("%s: refused %q, want %q", name, got, c.want)
		}
	}
}

// A provider that was written before the container provider had these fields must not come to ignore them.
func TestLaterFieldsNeedTheirOwnNames(t *testing.T) {
	pod := podOf(t, `{volumes: [{csi: {driver: d}}, {image: {reference: r}}], containers: [{env: [{valueFrom: {fileKeyRef: {key: k}}}]}], runtimeClassName: c, hostUsers: false}`)
	const all = "volumes[0].csi volumes[1].image containers[0].env[0].valueFrom.fileKeyRef runtimeClassName hostUsers"
	for _, support := range []Support{Supervised(), Supports("volumes", "containers", "securityContext"), Supervised().With("volumes", "containers.env.valueFrom")} {
		if got := refusedPaths(t, support.Check(pod)); got != all {
			t.Errorf("refused %q, want %q", got, all)
		}
		named := support.With("volumes.csi", "volumes.image", "containers.env.valueFrom.fileKeyRef", "runtimeClassName", "hostUsers")
		if err := named.Check(pod); err != nil {
			t.Errorf("with their names: %v", err)
		}
	}
}

func TestCheckInputs(t *testing.T) {
	for spec, want := range map[string]string{
		"initContainers: [{env: [{valueFrom: {secretKeyRef: {}}}, {valueFrom: {fileKeyRef: {}}}]}]": "",
		"containers: [{envFrom: [{prefix: p}], env: [{valueFrom: {}}]}]":                            "containers[0].envFrom[0] containers[0].env[0].valueFrom",
		"volumes: [{projected: {sources: [{clusterTrustBundle: {}}]}}]":                             "volumes[0].projected.sources[0].clusterTrustBundle",
		"volumes: [{projected: {sources: [{podCertificate: {}}]}}]":                                 "volumes[0].projected.sources[0].podCertificate",
		"volumes: [{projected: {sources: [{serviceAccountToken: {}}, {}]}}]":                        "volumes[0].projected.sources[1]",
		"volumes: [{downwardAPI: {items: [{fieldRef: {}}, {path: p, mode: 1}]}}]":                   "volumes[0].downwardAPI.items[1]",
		"volumes: [{secret: {items: [{user: 1}]}}]":                                                 "volumes[0].secret.items[0].user",
		"volumes: [{configMap: {defaultUser: 1}}]":                                                  "volumes[0].configMap.defaultUser",
		"{volumes: [{secret: {items: [{key: k}]}}], containers: [{env: [{name: A}]}]}":              "",
		"{resourceClaims: [{name: gpu}], volumes: [{nfs: {}}]}":                                     "",
		"ephemeralContainers: [{env: [{valueFrom: {}}]}]":                                           "",
	} {
		if got := refusedPaths(t, CheckInputs(podOf(t, spec))); got != want {
			t.Errorf("%s: refused %q, want %q", spec, got, want)
		}
	}
}

func TestEphemeralRefusalsAreThoseOfOneContainer(t *testing.T) {
	refusals := Supervised().EphemeralRefusals(podOf(t, "{hostPID: true, ephemeralContainers: [{tty: true}, {stdin: true}, {tty: true}]}"), 1)
	equal(t, "ephemeralContainers[1].stdin", refusedPaths(t, refusals.Err()))
}

func TestWithLeavesItsReceiverAlone(t *testing.T) {
	first := Supports("hostPID")
	first.With("hostIPC")
	equal(t, "hostIPC", refusedPaths(t, first.Check(podOf(t, "{hostPID: true, hostIPC: true}"))))
}

func TestAnUnknownNamePanics(t *testing.T) {
	for _, name := range []string{"", "env", "spec.hostPID", "initContainers.env", "containers.envs"} {
		func() {
			defer func() { equal(t, fmt.Sprintf("podspec: a pod's spec has no field %q", name), fmt.Sprint(recover())) }()
			Supports(name)
		}()
	}
}
