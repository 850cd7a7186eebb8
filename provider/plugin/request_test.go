package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func withVolume(pod *v1.Pod, name string, source v1.VolumeSource) *v1.Pod {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
	return pod
}

func withEnv(variable v1.EnvVar) *v1.Pod {
	pod := newPod()
	pod.Spec.Containers[0].Env = []v1.EnvVar{variable}
	return pod
}

func TestPlainRequestCarriesVolumesAndEnv(t *testing.T) {
	b, agent := setUpAs(t, Plain)
	spec := withEnv(v1.EnvVar{Name: "A", Value: "b", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}}})
	spec.Spec.RestartPolicy = v1.RestartPolicyAlways
	settings := v1.LocalObjectReference{Name: "settings"}
	withVolume(spec, "all", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: settings}})
	withVolume(spec, "some", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: settings, Items: []v1.KeyToPath{{Key: "k", Path: "renamed"}}}})
	withVolume(spec, "login", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "password"}})
	withVolume(spec, "facts", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{}})
	pod := agent.Add(spec)
	pod.Inputs.SetFiles("all", provider.File{Path: "k", Data: []byte("v")}, provider.File{Path: "blob", Data: []byte{0xff}})
	pod.Inputs.SetFiles("some", provider.File{Path: "renamed", Data: []byte("v")})
	pod.Inputs.SetFiles("login", provider.File{Path: "p", Data: []byte("hunter2")})

	pod.Inputs.SetFilesError(errors.New(`configmap "settings" not found`))
	pod.Await("waiting for its volume", func(s provider.Status) bool {
		return strings.Contains(s.Containers[0].State.Waiting.Message, `configmap "settings" not found`)
	})
	pod.Inputs.SetEnvError(errors.New(`secret "s" not found`))
	pod.Inputs.SetFilesError(nil)
	awaitWaiting(pod, "CreateContainerConfigError")
	pod.Inputs.SetEnvError(nil)
	pod.AwaitReady()

	var got createRequest
	if err := json.Unmarshal([]byte(b.received("/create")[0]), &got); err != nil {
		t.Fatal(err)
	}
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: "default", Name: name} }
	if diff := cmp.Diff([]containerFiles{{
		Name: "main",
		ConfigMaps: []configMap{
			{Metadata: named("settings"), Data: map[string]string{"k": "v"}, BinaryData: map[string][]byte{"blob": {0xff}}},
			{Metadata: named("settings-items-some"), Data: map[string]string{"renamed": "v"}},
		},
		Projected: []configMap{{Metadata: named("facts"), Data: map[string]string{}}},
		Secrets:   []secret{{Metadata: named("password"), Data: map[string][]byte{"p": []byte("hunter2")}}},
		EmptyDirs: []string{},
	}}, got.Containers, cmpopts.IgnoreFields(metav1.ObjectMeta{}, "UID")); diff != "" {
		t.Error(diff)
	}
	sent := got.Pod.Spec
	if !slices.Equal(sent.Containers[0].Env, []v1.EnvVar{{Name: "A", Value: "b"}}) || sent.RestartPolicy != v1.RestartPolicyNever ||
		sent.Volumes[1].ConfigMap.Name != "settings-items-some" || sent.Volumes[3].Projected == nil {
		t.Errorf("got the spec %+v", sent)
	}
}

func TestSecretsGoToCreateAlone(t *testing.T) {
	b, agent := setUp(t)
	const value = "hunter2"
	b.on("/create", after(answer(http.StatusInternalServerError, "cannot use "+value)))
	pod := agent.Start(withEnv(v1.EnvVar{Name: "P", Value: value, ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{Key: "p"}}}))
	pod.AwaitReady()
	b.set(pod, `{"terminated":{"exitCode":1,"reason":"P=`+value+`","message":"P=`+value+`"}}`)
	status, _ := json.Marshal(pod.AwaitFinished())
	record, err := os.ReadFile(checkpointFolder(agent.Host.StateDir).Path(pod.Spec.UID))
	if err != nil {
		t.Fatal(err)
	}
	pod.Remove()
	eventually(t, "/delete", func() bool { return !b.has(pod) })

	if !strings.Contains(b.received("/create")[0], value) {
		t.Error("/create lacks the value")
	}
	for place, content := range map[string]any{
		"status": string(status), "record": string(record), "events": agent.Events(),
		"/status": b.received("/status"), "/delete": b.received("/delete"),
	} {
		if text := fmt.Sprint(content); strings.Contains(text, value) {
			t.Errorf("the value is in %s: %s", place, text)
		}
	}
}

func TestCheck(t *testing.T) {
	token := withVolume(newPod(), "token", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		Sources: []v1.VolumeProjection{{ServiceAccountToken: &v1.ServiceAccountTokenProjection{}}},
	}})
	sidecar := newPod()
	sidecar.Spec.InitContainers = []v1.Container{{Name: "side", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}}
	// Check dials nothing.
	const remote = "http://plugin.invalid"
	for _, c := range []struct {
		url   string
		allow bool
		pod   *v1.Pod
		want  string
	}{
		{remote, false, newPod(), ""},
		{remote, false, token, "automountServiceAccountToken: false"},
		{remote, false, withVolume(newPod(), "s", v1.VolumeSource{Secret: &v1.SecretVolumeSource{}}), "spec.volumes[0].secret: the Secret" + notInPlain},
		{remote, false, withEnv(v1.EnvVar{ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{}}}), "env[0].valueFrom.secretKeyRef"},
		{remote, true, token, ""},
		{"https://plugin.invalid", false, token, ""},
		{"http://localhost:1", false, token, ""},
		{"http://[::1]:1", false, token, ""},
		{"unix:///s", false, token, ""},
		{remote, false, sidecar, "spec.initContainers[0].restartPolicy"},
		{remote, false, withVolume(newPod(), "v", v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{}}), "spec.volumes[0].persistentVolumeClaim"},
		{remote, false, withEnv(v1.EnvVar{ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.podIP"}}}), "env[0].valueFrom.fieldRef"},
	} {
		opts := settingsFor(t, c.url)
		opts.AllowPlainSecrets = c.allow
		if err := opts.check(Portable, c.pod); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.url, err, c.want)
		} else if refusal, ok := errors.AsType[*provider.Rejection](err); ok && refusal.Local != strings.Contains(refusal.Message, notInPlain) {
			t.Errorf("%v: only what the URL decides is Local", err)
		}
	}
}

func TestChangesAfterSubmissionAreRefused(t *testing.T) {
	_, agent := setUp(t)
	pod := startReady(agent, 1)[0]
	spec := &pod.Spec.Spec
	spec.Containers[0].Image = "other"
	spec.Containers[0].Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse("2")}
	spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}}
	status := pod.Sync()
	warned := slices.ContainsFunc(agent.Events(), func(e provider.Event) bool { return e.Reason == reasonUnsupported })
	if !warned || status.Containers[0].Image != "busybox" || status.ResizeError == "" || status.EphemeralContainers[0].State.Waiting.Reason != reasonUnsupported {
		t.Errorf("got %+v, and the events %v", status, agent.Events())
	}
}
