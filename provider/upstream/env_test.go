package upstream_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/vkubelet/vkubelet/provider"
)

func ref(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func secretVar(name, secret, key string, optional bool) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: ref(secret), Key: key, Optional: &optional}}}
}

func fieldVar(name, path string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}}
}

func newSecret(name, key, value string) *v1.Secret {
	return &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string][]byte{key: []byte(value)}}
}

func TestEnvIsResolvedAsUpstreamDoes(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		spec := server("web")
		main := &spec.Spec.Containers[0]
		main.Command = []string{"echo", "$(NAME)"}
		main.EnvFrom = []v1.EnvFromSource{
			{Prefix: "C_", ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("config")}},
			{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("absent"), Optional: new(true)}},
		}
		main.Env = []v1.EnvVar{
			fieldVar("NAME", "metadata.name"),
			secretVar("TOKEN", "secret", "token", false),
			secretVar("ABSENT", "secret", "absent", true),
			{Name: "C_B", Value: "$(C_B) $(NAME) $(DB_PORT) $(LATER) $$(NAME)"},
			{Name: "LATER", Value: "later"},
			{Name: "DB_HOST", Value: "mine"},
			{Name: "CPU", ValueFrom: &v1.EnvVarSource{ResourceFieldRef: &v1.ResourceFieldSelector{Resource: "limits.cpu"}}},
		}
		pod := agent.Add(spec)
		pod.Inputs.SetConfigMap("config", &v1.ConfigMap{Data: map[string]string{"A": "$(NAME)", "B": "b", "no good": "x"}})
		pod.Inputs.SetSecret("secret", newSecret("secret", "token", "hush"))
		pod.Inputs.SetServiceEnv(provider.EnvVar{Name: "DB_HOST", Value: "10.0.0.1"}, provider.EnvVar{Name: "DB_PORT", Value: "5432"})
		pod.AwaitReady()

		got := f.lastGiven("CreatePod").Spec.Containers[0]
		want(t, "env", got.Env, []v1.EnvVar{
			{Name: "C_A", Value: "$(NAME)"}, {Name: "C_B", Value: "b web 5432 $(LATER) $(NAME)"},
			{Name: "DB_HOST", Value: "mine"}, {Name: "DB_PORT", Value: "5432"},
			{Name: "LATER", Value: "later"}, {Name: "NAME", Value: "web"}, {Name: "TOKEN", Value: "hush"},
		})
		want(t, "envFrom", got.EnvFrom, []v1.EnvFromSource{})
		want(t, "the command", got.Command, main.Command)
		want(t, "the events", reasons(agent), []string{
			"InvalidEnvironmentVariableNames", "OptionalConfigMapNotFound", "OptionalSecretKeyNotFound", "UnresolvedEnvironmentVariable", "ProviderCreateSuccess",
		})

		pod.Inputs.SetSecret("secret", newSecret("secret", "token", "changed"))
		pod.Sync()
		pass(time.Minute)
		want(t, "calls of UpdatePod after a Secret changed", f.count("UpdatePod"), 0)
	})
}

func TestPodWaitsForItsEnv(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		agent := f.start(t)
		spec := server("web")
		spec.Spec.Containers[0].Env = []v1.EnvVar{secretVar("TOKEN", "secret", "token", false)}
		pod := agent.Add(spec)
		for _, change := range []func(){
			func() { pod.Inputs.SetFilesError(errors.New("timeout")) },
			func() { pod.Inputs.SetFilesError(nil) },
			func() { pod.Inputs.SetSecret("secret", newSecret("secret", "other", "")) },
		} {
			change()
			pod.Sync()
			pass(time.Hour)
			want(t, "the reason", pod.Sync().Containers[0].State.Waiting.Reason, "CreateContainerConfigError")
		}
		pod.Inputs.SetSecret("secret", newSecret("secret", "token", "hush"))
		pod.Sync()
		pass(0)
		want(t, "the events", reasons(agent), []string{"FailedToReadMandatorySecret", "MandatorySecretNotFound", "MandatorySecretKeyNotFound", "ProviderCreateSuccess"})
	})
}

func TestStatusFieldsAreRefusedUnlessTheProviderResolves(t *testing.T) {
	spec := server("web")
	spec.Spec.Containers[0].Env = []v1.EnvVar{fieldVar("IP", "status.podIP")}
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		if err := f.start(t).Provider.Check(spec); err == nil || !strings.Contains(err.Error(), "spec.containers[0].env[0].valueFrom.fieldRef") {
			t.Errorf("Check gave %v, want a refusal that names the field", err)
		}
	})
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		f.options.SkipDownwardAPIResolution = true
		ready(f.start(t), spec)
		want(t, "env", f.lastGiven("CreatePod").Spec.Containers[0].Env, spec.Spec.Containers[0].Env)
	})
}

func TestVariablesFromFilesAreRefused(t *testing.T) {
	spec := server("web")
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "A", ValueFrom: &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{Key: "A"}}}}
	for _, skip := range []bool{false, true} {
		withStyle(t, style{}, func(t *testing.T, f *fake) {
			f.options.SkipDownwardAPIResolution = skip
			if err := f.start(t).Provider.Check(spec); err == nil || !strings.Contains(err.Error(), "spec.containers[0].env[0].valueFrom.fileKeyRef") {
				t.Errorf("Check gave %v, want a refusal that names the field", err)
			}
		})
	}
}

func TestListersServeWhatPodsName(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		var bound []*v1.Pod
		f.bound = func() []*v1.Pod { return bound }
		f.services = []*v1.Service{{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "db"}}, {ObjectMeta: metav1.ObjectMeta{Namespace: "b", Name: "db"}}}
		agent := f.start(t)
		spec := server("web")
		spec.Labels = map[string]string{"app": "web"}
		spec.Spec.ImagePullSecrets = []v1.LocalObjectReference{ref("pull"), ref("absent")}
		spec.Spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: ref("files")}}}}
		pod := ready(agent, spec)
		bound = []*v1.Pod{pod.Spec}
		pod.Inputs.SetSecret("pull", newSecret("pull", "key", "value"))
		pod.Inputs.SetSecret("unnamed", newSecret("unnamed", "key", "value"))
		pod.Inputs.SetConfigMap("files", &v1.ConfigMap{Data: map[string]string{"a": "b"}})

		secrets, err := f.config.Secrets.List(labels.Everything())
		want(t, "List's error", err, nil)
		want(t, "the Secrets", secrets, []*v1.Secret{newSecret("pull", "key", "value")})
		for _, name := range [][2]string{{"default", "unnamed"}, {"default", "absent"}, {"other", "pull"}, {"default", ""}} {
			if _, err := f.config.Secrets.Secrets(name[0]).Get(name[1]); !apierrors.IsNotFound(err) {
				t.Errorf("Secret %s gave %v, want not found", name, err)
			}
		}
		configMap, _ := f.config.ConfigMaps.ConfigMaps("default").Get("files")
		want(t, "the ConfigMap", configMap.Data, map[string]string{"a": "b"})
		services, _ := f.config.Services.Services("b").List(labels.Everything())
		want(t, "the Services", services, f.services[1:])
		pods, _ := f.config.Pods.List(labels.SelectorFromSet(labels.Set{"app": "web"}))
		want(t, "the pod's address", pods[0].Status.PodIP, "192.0.2.1")
		pods, _ = f.config.Pods.List(labels.SelectorFromSet(labels.Set{"app": "other"}))
		want(t, "the pods of another app", len(pods), 0)

		bound = []*v1.Pod{agent.Start(server("web")).Spec}
		if _, err := f.config.Pods.Pods("default").Get("web"); !apierrors.IsNotFound(err) {
			t.Errorf("a pod that waits for its name gave %v, want not found", err)
		}
	})
}
