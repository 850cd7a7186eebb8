package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

func equal[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func parse[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func testOwner() remoteapi.Owner { return remoteapi.Owner{Cluster: "home", Node: "burst"} }

func homePod(t *testing.T, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{Spec: parse[v1.PodSpec](t, spec)}
	pod.Namespace, pod.Name, pod.UID = "team", "web", "uid-1"
	return pod
}

// echoInputs answers with what it was asked.
type echoInputs struct{ provider.Inputs }

func (echoInputs) Field(path string) (string, error) { return "$(" + path + ")", nil }

func (echoInputs) ServiceEnv() ([]provider.EnvVar, error) {
	return []provider.EnvVar{
		{Name: "DB_SERVICE_HOST", Value: "10.0.0.9"}, {Name: "KUBERNETES_SERVICE_HOST", Value: "fd00::1"}, {Name: "KUBERNETES_SERVICE_PORT", Value: "6443"},
	}, nil
}

// ConfigMap and Secret have one key, which is their name.
func (echoInputs) ConfigMap(_ context.Context, name string) (*v1.ConfigMap, error) {
	return &v1.ConfigMap{Data: map[string]string{name: ""}}, nil
}

func (echoInputs) Secret(_ context.Context, name string) (*v1.Secret, error) {
	return &v1.Secret{Data: map[string][]byte{name: nil}}, nil
}

func (echoInputs) Files(_ context.Context, volume *v1.Volume) (files []provider.File, _ error) {
	for _, source := range volume.Projected.Sources {
		if token := source.ServiceAccountToken; token != nil {
			files = append(files, provider.File{Path: token.Path, Data: []byte(token.Audience)})
			continue
		}
		for _, item := range source.DownwardAPI.Items {
			if item.FieldRef != nil {
				files = append(files, provider.File{Path: item.Path, Data: []byte(item.FieldRef.FieldPath)})
			}
		}
	}
	return files, nil
}

func translated(t *testing.T, home *v1.Pod) *v1.Pod {
	t.Helper()
	before := home.DeepCopy()
	remote, err := remotePod(t.Context(), testOwner(), home, echoInputs{}, map[string]string{"pool": "gpu"}, exports.Access{})
	if err != nil {
		t.Fatal(err)
	}
	equal(t, before, home)
	return remote
}

func TestWhatNamesHomeThingsStaysAtHome(t *testing.T) {
	remote := translated(t, homePod(t, `
nodeName: burst
nodeSelector: {type: virtual-kubelet}
affinity: {podAntiAffinity: {}}
topologySpreadConstraints: [{maxSkew: 1}]
schedulerName: mine
priorityClassName: high
priority: 10
preemptionPolicy: Never
overhead: {cpu: 1}
readinessGates: [{conditionType: balancer}]
activeDeadlineSeconds: 5
serviceAccountName: robot
serviceAccount: robot
automountServiceAccountToken: true
enableServiceLinks: true
ephemeralContainers: [{name: debug}]
runtimeClassName: gvisor
tolerations:
- {key: virtual-kubelet.io/provider, operator: Exists}
- {operator: Exists}
- {key: node-role.kubernetes.io/control-plane, operator: Exists}
- {key: node.kubernetes.io/unschedulable, operator: Exists}
- {key: node.kubernetes.io/not-ready, operator: Exists}
- {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
- {key: nvidia.com/gpu, operator: Exists}`))
	equal(t, parse[v1.PodSpec](t, `
hostname: web
nodeSelector: {pool: gpu}
schedulingGates: [{name: virtual-kubelet.io/hand-over}]
automountServiceAccountToken: false
enableServiceLinks: false
runtimeClassName: gvisor
tolerations:
- {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
- {key: nvidia.com/gpu, operator: Exists}`), remote.Spec)
}

func TestAPodCannotForgeTheMark(t *testing.T) {
	home := homePod(t, "{}")
	home.Labels = map[string]string{"app": "web", remoteapi.ClusterKey: "other", remoteapi.NodeKey: "other", uidKey: "other", remoteapi.NamespaceKey: "other"}
	home.Annotations = map[string]string{"prometheus.io/port": "80", "iam.amazonaws.com/role": "admin", remoteapi.NameKey: "other"}
	remote := translated(t, home)
	equal(t, map[string]string{"app": "web", remoteapi.ClusterKey: "home", remoteapi.NodeKey: "burst", uidKey: "uid-1", remoteapi.NamespaceKey: "team"}, remote.Labels)
	delete(remote.Annotations, remoteapi.AppliedKey)
	equal(t, map[string]string{"prometheus.io/port": "80", remoteapi.NodeKey: "burst", remoteapi.NamespaceKey: "team", remoteapi.NameKey: "web"}, remote.Annotations)
}

func TestServiceVariablesYieldToThePodsOwn(t *testing.T) {
	home := homePod(t, `containers: [{name: c, env: [{name: URL, value: $(DB_HOST)}, {name: DB_HOST, value: own}], envFrom: [{configMapRef: {name: DB_PORT}}]}]`)
	links := []v1.EnvVar{{Name: "DB_HOST", Value: "10.0.0.7"}, {Name: "DB_PORT", Value: "80"}}
	remote, err := remotePod(t.Context(), testOwner(), home, echoInputs{}, nil, exports.Access{Env: links})
	equal(t, nil, err)
	env := slices.DeleteFunc(remote.Spec.Containers[0].Env, func(v v1.EnvVar) bool { return strings.HasPrefix(v.Name, "KUBERNETES_") })
	equal(t, slices.Concat(links[:1], home.Spec.Containers[0].Env), env)
}

func TestEveryContainerHasTheHomeEnvironment(t *testing.T) {
	const container = `[{name: c, env: [
  {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}},
  {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}},
  {name: WORD, valueFrom: {secretKeyRef: {name: words, key: k}}}]}]`
	home := homePod(t, "{initContainers: "+container+", containers: "+container+", ephemeralContainers: "+container+"}")
	remote := translated(t, home)
	ephemeral, err := remoteEphemeral(t.Context(), home, 0, echoInputs{}, nil)
	if err != nil {
		t.Fatal(err)
	}
	want := parse[[]v1.EnvVar](t, `
- {name: KUBERNETES_SERVICE_HOST, value: "fd00::1"}
- {name: KUBERNETES_SERVICE_PORT, value: "6443"}
- {name: KUBERNETES_SERVICE_PORT_HTTPS, value: "6443"}
- {name: KUBERNETES_PORT, value: "tcp://[fd00::1]:6443"}
- {name: KUBERNETES_PORT_443_TCP, value: "tcp://[fd00::1]:6443"}
- {name: KUBERNETES_PORT_443_TCP_PROTO, value: tcp}
- {name: KUBERNETES_PORT_443_TCP_PORT, value: "6443"}
- {name: KUBERNETES_PORT_443_TCP_ADDR, value: "fd00::1"}
- {name: KUBERNETES_PORT_6443_TCP, value: "tcp://[fd00::1]:6443"}
- {name: KUBERNETES_PORT_6443_TCP_PROTO, value: tcp}
- {name: KUBERNETES_PORT_6443_TCP_PORT, value: "6443"}
- {name: KUBERNETES_PORT_6443_TCP_ADDR, value: "fd00::1"}
- {name: NAME, value: $$(metadata.name)}
- {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
- {name: WORD, valueFrom: {secretKeyRef: {name: `+mirrorName("words")+`, key: k}}}`)
	equal(t, want, remote.Spec.InitContainers[0].Env)
	equal(t, want, remote.Spec.Containers[0].Env)
	equal(t, want, ephemeral.Env)
}

func TestEnvFromReplacesTheDefaults(t *testing.T) {
	home := homePod(t, `containers: [{envFrom: [
  {configMapRef: {name: KUBERNETES_SERVICE_HOST}}, {prefix: KUBERNETES_, secretRef: {name: SERVICE_PORT}}, {prefix: X, secretRef: {name: KUBERNETES_PORT}}]}]`)
	env := translated(t, home).Spec.Containers[0].Env
	equal(t, []string{"KUBERNETES_SERVICE_PORT_HTTPS", "KUBERNETES_PORT"}, []string{env[0].Name, env[1].Name})
}

func TestHostnameKeepsItsDots(t *testing.T) {
	home := homePod(t, "{setHostnameAsFQDN: false, containers: [{}]}")
	home.Name = "web.v1"
	spec := translated(t, home).Spec
	equal(t, "web-v1", spec.Hostname)
	equal(t, &home.Name, spec.HostnameOverride)
	equal(t, true, slices.Contains(spec.Containers[0].Env, v1.EnvVar{Name: "HOSTNAME", Value: home.Name}))
}

func TestATokenIsThePodsToRead(t *testing.T) {
	for spec, want := range map[string]*int32{
		"containers: [{}]": nil,
		"securityContext: {fsGroup: 5}, containers: [{}]":                                      new(int32(0o600)),
		"securityContext: {runAsUser: 0}, containers: [{}]":                                    new(int32(0o600)),
		"securityContext: {runAsUser: 7}, containers: [{}, {securityContext: {runAsUser: 7}}]": new(int32(0o644)),
		"securityContext: {runAsUser: 7}, containers: [{}, {securityContext: {runAsUser: 8}}]": nil,
		"initContainers: [{}], containers: [{securityContext: {runAsUser: 7}}]":                nil,
	} {
		remote := translated(t, homePod(t, "{"+spec+", volumes: [{projected: {defaultMode: 0400, sources: [{serviceAccountToken: {path: token}}]}}]}"))
		equal(t, want, remote.Spec.Volumes[0].Projected.Sources[0].Secret.Items[0].Mode)
	}
}

func TestAFieldThatTheRemoteClusterDropsIsRefused(t *testing.T) {
	home := homePod(t, "{hostUsers: false, hostnameOverride: a.b, containers: [{name: main, lifecycle: {stopSignal: SIGINT}}]}")
	remote := translated(t, home)
	remote.Spec.Containers = slices.Insert(remote.Spec.Containers, 0, v1.Container{Name: "injected"})
	equal(t, nil, checkNothingDropped(home, remote))
	remote.Spec.HostUsers, remote.Spec.Containers[1].Lifecycle = nil, nil
	equal(t, "the remote cluster does not support spec.hostUsers, lifecycle.stopSignal of container main", fmt.Sprint(checkNothingDropped(home, remote)))
}

func TestEveryReferencePointsAtAMirror(t *testing.T) {
	const spec = `
imagePullSecrets: [{name: "@a"}, {name: ""}]
volumes:
- {name: v1, configMap: {name: "@b"}}
- {name: v2, secret: {secretName: "@c"}}
- {name: v3, projected: {sources: [{configMap: {name: "@d"}}, {secret: {name: "@e"}}]}}
containers:
- envFrom: [{configMapRef: {name: "@f"}}, {secretRef: {name: "@g"}}]
  env: [{valueFrom: {configMapKeyRef: {name: "@h", key: k}}}, {valueFrom: {secretKeyRef: {name: "@i", key: k}}}]`
	var renamed []string
	for name := range strings.SplitSeq("abcdefghi", "") {
		renamed = append(renamed, "@"+name, mirrorName(name))
	}
	pod := homePod(t, strings.ReplaceAll(spec, "@", ""))
	referencesOf(pod).pointAtMirrors()
	equal(t, homePod(t, strings.NewReplacer(renamed...).Replace(spec)), pod)
}

func TestTokensAndFieldsComeFromThePodsOwnSecret(t *testing.T) {
	home := homePod(t, `
volumes:
- name: api
  projected:
    defaultMode: 0440
    sources: [{serviceAccountToken: {path: token, audience: vault}}, {configMap: {name: kube-root-ca.crt}}]
- name: self
  downwardAPI:
    items:
    - {path: a/name, mode: 0400, fieldRef: {fieldPath: metadata.name}}
    - {path: cpu, resourceFieldRef: {resource: limits.cpu}}`)
	token, name := fileKey("api", "token"), fileKey("self", "a/name")
	equal(t, parse[[]v1.Volume](t, strings.NewReplacer("OWN", filesSecretName(home), "TOKEN", token, "NAME", name, "ROOT", mirrorName("kube-root-ca.crt")).Replace(`
- name: api
  projected:
    defaultMode: 0440
    sources: [{secret: {name: OWN, items: [{key: TOKEN, path: token}]}}, {configMap: {name: ROOT}}]
- name: self
  projected:
    sources:
    - secret: {name: OWN, items: [{key: NAME, path: a/name, mode: 0400}]}
    - downwardAPI: {items: [{path: cpu, resourceFieldRef: {resource: limits.cpu}}]}`)), translated(t, home).Spec.Volumes)

	data, err := homeFiles(t.Context(), home, echoInputs{})
	if err != nil {
		t.Fatal(err)
	}
	equal(t, map[string][]byte{token: []byte("vault"), name: []byte("metadata.name")}, data)
}

func TestOnlyPullSecretsKeepTheirType(t *testing.T) {
	equal(t, v1.SecretTypeOpaque, mirroredType(v1.SecretTypeServiceAccountToken))
	equal(t, v1.SecretTypeDockerConfigJson, mirroredType(v1.SecretTypeDockerConfigJson))
}

func TestEventsSpeakOfHomeNames(t *testing.T) {
	home := homePod(t, "{imagePullSecrets: [{name: registry}]}")
	event := &v1.Event{Type: v1.EventTypeWarning, Reason: "Failed", Message: remotePodName("web", home.UID) + " in vk-team lacks " + mirrorName("registry")}
	event.InvolvedObject = v1.ObjectReference{Namespace: "vk-team", FieldPath: "spec.initContainers{setup}"}
	equal(t, provider.Event{Pod: home, Container: "setup", Warning: true, Reason: "Failed", Message: "web in team lacks registry"}, homeEvent(event, home))
}
