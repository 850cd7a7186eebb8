package inputs

import (
	"fmt"
	"net/url"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/vkubelet/vkubelet/provider"
)

func TestEnvSources(t *testing.T) {
	settings := v1.EnvFromSource{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: named("settings")}}
	from := func(prefix, name string, optional bool) v1.EnvFromSource {
		return v1.EnvFromSource{Prefix: prefix, SecretRef: &v1.SecretEnvSource{LocalObjectReference: named(name), Optional: &optional}}
	}
	inCluster(t, sampleSources(), func(_ *testing.T, c *cluster) {
		in := c.For(testPod("p"))
		c.wantVars(in, v1.Container{EnvFrom: []v1.EnvFromSource{settings, from("", "login", false)}}, "a=hunter2", "b=$(a)")
		c.wantVars(in, v1.Container{EnvFrom: []v1.EnvFromSource{from("P_", "login", false), from("", "gone", true)}}, "P_a=hunter2")
		c.wantVars(in, v1.Container{EnvFrom: []v1.EnvFromSource{from("", "gone", false)}}, `secret "gone" not found`)
		c.wantVars(in, v1.Container{EnvFrom: []v1.EnvFromSource{settings}, Env: []v1.EnvVar{
			{Name: "a", Value: "$(a)$(a)"}, {Name: "c", Value: "$(b) $(d) $$(a)"}, {Name: "d"},
		}}, "a=11", "b=$(a)", "c=$(a) $(d) $(a)", "d=")
		c.wantVars(in, withEnv(secretVar("gone", "a", true), secretVar("login", "z", true)))
		c.wantVars(in, withEnv(secretVar("nul", "a", false)), `the value of environment variable "V" contains a NUL byte`)
		c.wantVars(in, withEnv(v1.EnvVar{Name: "V", ValueFrom: &v1.EnvVarSource{
			ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: named("settings"), Key: "blob"},
		}}), "couldn't find key blob in ConfigMap ns/settings")

		doubling := slices.Repeat([]v1.EnvVar{{Name: "V", Value: "$(V)$(V)"}}, 64)
		c.wantVars(in, withEnv(doubling...), "the container's $(NAME) references expand to more than 8 MiB")
	})
}

func TestEnvKnowsWhereASecretWasExpanded(t *testing.T) {
	vars := []v1.EnvVar{
		{Name: "KEY", ValueFrom: secretVar("login", "a", false).ValueFrom}, {Name: "DERIVED", Value: "x$(KEY)"},
		{Name: "PLAIN", Value: "$$(KEY)"}, {Name: "OVER_a", Value: "overridden"},
	}
	from := []v1.EnvFromSource{
		{Prefix: "ALL_", SecretRef: &v1.SecretEnvSource{LocalObjectReference: named("login")}},
		{Prefix: "OVER_", SecretRef: &v1.SecretEnvSource{LocalObjectReference: named("login")}},
	}
	inCluster(t, sampleSources(), func(t *testing.T, c *cluster) {
		in := c.For(testPod("p"))
		for word, want := range map[string]bool{
			"a $(KEY)": true, "$(DERIVED)": true, "$(ALL_a)": true, "$(PLAIN)": false, "$(OVER_a)": false, "$$(KEY)": false,
		} {
			env, err := in.Env(t.Context(), &v1.Container{
				Env: vars, EnvFrom: from, Args: []string{word, "$(KEY)"}, VolumeMounts: []v1.VolumeMount{{SubPathExpr: word}},
			}, provider.EnvFacts{})
			if err != nil || env.SecretCommand != want || env.SecretSubPath != want {
				t.Errorf("%s: got %t, %t and %v, want %t", word, env.SecretCommand, env.SecretSubPath, err, want)
			}
		}
	})
}

func TestFieldRef(t *testing.T) {
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		for path, want := range map[string]string{
			"metadata.name":           "V=p",
			"metadata.namespace":      "V=ns",
			"metadata.uid":            "V=p-uid",
			"metadata.labels['app']":  "V=shop",
			"metadata.labels['none']": "V=",
			"spec.nodeName":           "V=node",
			"spec.serviceAccountName": "V=robot",
			"status.podIP":            "V=10.1.0.2",
			"status.podIPs":           "V=10.1.0.2,fd01::2",
			"status.hostIP":           "V=192.0.2.1",
			"status.hostIPs":          "V=192.0.2.1,fd00::1",
			"status.phase":            "unsupported fieldPath: status.phase",

			"metadata.annotations['example.com/note']": "V=a \"b\"\nc",
		} {
			from := &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}
			c.wantVars(c.For(testPod("p")), withEnv(v1.EnvVar{Name: "V", ValueFrom: from}), want)
		}
	})
}

func TestResourceFieldRef(t *testing.T) {
	pod := testPod("p")
	pod.Spec.Resources = &v1.ResourceRequirements{Limits: v1.ResourceList{"memory": resource.MustParse("1Gi")}}
	pod.Spec.InitContainers = []v1.Container{{Name: "bare"}}
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		for _, test := range []struct{ container, resource, divisor, want string }{
			{"", "requests.cpu", "0", "V=1"},
			{"", "requests.cpu", "1m", "V=250"},
			{"", "limits.memory", "0", "V=100000000"},
			{"", "limits.memory", "1Mi", "V=96"},
			{"", "limits.hugepages-2Mi", "1Mi", "V=4"},
			{"bare", "requests.memory", "1", "V=0"},
			{"bare", "limits.cpu", "1m", "V=3500"},
			{"bare", "limits.memory", "1Mi", "V=1024"},
			{"none", "limits.cpu", "1", "container none not found"},
			{"", "limits.gpu", "1", "unsupported container resource : limits.gpu"},
		} {
			container := withEnv(v1.EnvVar{Name: "V", ValueFrom: &v1.EnvVarSource{ResourceFieldRef: &v1.ResourceFieldSelector{
				ContainerName: test.container, Resource: test.resource, Divisor: resource.MustParse(test.divisor),
			}}})
			container.Resources = v1.ResourceRequirements{
				Requests: v1.ResourceList{"cpu": resource.MustParse("250m")},
				Limits:   v1.ResourceList{"memory": resource.MustParse("100M"), "hugepages-2Mi": resource.MustParse("4Mi")},
			}
			c.wantVars(c.For(pod), container, test.want)
		}
	})
}

func TestProviderVariablesAndExpansion(t *testing.T) {
	inCluster(t, nil, func(t *testing.T, c *cluster) {
		container := withEnv(v1.EnvVar{Name: "ROOT", Value: "mine"}, v1.EnvVar{Name: "A", Value: "$(ROOT)/a"}, v1.EnvVar{Name: "UP", Value: ".."})
		container.Command, container.Args = []string{"$(A)"}, []string{"$$(A)", "$(B)"}
		resolve := func(subPathExpr string) (provider.Env, error) {
			container.VolumeMounts = []v1.VolumeMount{{Name: "v", SubPathExpr: subPathExpr}}
			return c.For(testPod("p")).Env(t.Context(), &container, provider.EnvFacts{Vars: []provider.EnvVar{{Name: "ROOT", Value: "/r"}}})
		}
		env, err := resolve("x$(A)")
		equal(t, nil, err)
		equal(t, provider.Env{
			Vars:         []provider.EnvVar{{Name: "ROOT", Value: "/r"}, {Name: "A", Value: "/r/a"}, {Name: "UP", Value: ".."}},
			Command:      []string{"/r/a"},
			Args:         []string{"$(A)", "$(B)"},
			VolumeMounts: []v1.VolumeMount{{Name: "v", SubPath: "x/r/a"}},
		}, env)
		equal(t, "x$(A)", container.VolumeMounts[0].SubPathExpr)

		for expr, want := range map[string]string{
			"$(Z)/$(B)": "missing value for B, Z",
			"$(A)":      `subPathExpr "$(A)" of volume "v" must not expand to an absolute path`,
			"x/$(UP)":   `subPathExpr "x/$(UP)" of volume "v" must not expand to a path that contains '..'`,
		} {
			_, err := resolve(expr)
			equal(t, want, fmt.Sprint(err))
		}
	})
}

func TestServiceLinks(t *testing.T) {
	service := func(namespace, name, ip string, port v1.ServicePort) runtime.Object {
		return &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: v1.ServiceSpec{ClusterIP: ip, Ports: []v1.ServicePort{port}}}
	}
	api := func(host, port string) []string {
		link := "KUBERNETES_PORT_" + port + "_TCP"
		return []string{
			"KUBERNETES_PORT=tcp://" + host + ":" + port, link + "=tcp://" + host + ":" + port,
			link + "_ADDR=" + host, link + "_PORT=" + port, link + "_PROTO=tcp",
			"KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port, "KUBERNETES_SERVICE_PORT_HTTPS=" + port,
		}
	}
	dns := []string{
		"MY_DNS_PORT=udp://[fd02::a]:53", "MY_DNS_PORT_53_UDP=udp://[fd02::a]:53",
		"MY_DNS_PORT_53_UDP_ADDR=fd02::a", "MY_DNS_PORT_53_UDP_PORT=53", "MY_DNS_PORT_53_UDP_PROTO=udp",
		"MY_DNS_SERVICE_HOST=fd02::a", "MY_DNS_SERVICE_PORT=53",
	}
	inCluster(t, []runtime.Object{
		service("default", "kubernetes", "10.96.0.1", v1.ServicePort{Name: "https", Port: 443}),
		service("default", "elsewhere", "10.96.0.2", v1.ServicePort{Port: 80}),
		service("ns", "my-dns", "fd02::a", v1.ServicePort{Port: 53, Protocol: v1.ProtocolUDP}),
		service("ns", "headless", "None", v1.ServicePort{Port: 80}),
	}, func(_ *testing.T, c *cluster) {
		unlinked, inDefault := testPod("unlinked"), testPod("default")
		unlinked.Spec.EnableServiceLinks, inDefault.Spec.EnableServiceLinks, inDefault.Namespace = new(false), new(false), "default"
		c.wantVars(c.For(testPod("p")), withEnv(), slices.Concat(api("10.96.0.1", "443"), dns)...)
		c.wantVars(c.For(unlinked), withEnv(), api("10.96.0.1", "443")...)
		c.wantVars(c.For(inDefault), withEnv(), api("10.96.0.1", "443")...)
		c.routed.Store(false)
		c.wantVars(c.For(testPod("p")), withEnv(), slices.Concat(api("api.example", "6443"), dns)...)
	})
	inCluster(t, nil, func(_ *testing.T, c *cluster) {
		c.routed.Store(false)
		c.opts.APIServer = &url.URL{Scheme: "https", Host: "api.example"}
		c.wantVars(c.For(testPod("p")), withEnv(), api("api.example", "443")...)
	})
}
