package container

import (
	"encoding/json"
	"net"
	"os"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/relay"
)

func TestContainersComeBackFromAPowerCutWithNoAPIServerAndNoRegistry(t *testing.T) {
	authority, err := controlplane.NewAuthority("private")
	expect.NoError(t, err)
	listener, err := net.Listen("tcp", machine.IP+":0")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	private := relay.Start(listener, front(t, authority, "pod"))
	public := harness.NewProxy(t, images.Host)
	pushAs(t, "edge:1", marked(t, "first"))
	n := newBridgeNode(t)
	expect.NoError(t, os.Mkdir(n.path("manifests"), 0o700))
	resolvConf := n.write("resolv.conf", "nameserver 198.51.100.53\n")
	n.Env = append(n.Env, "VKUBELET_REGISTRY_CA="+n.write("registry-ca.crt", string(authority.PEM)),
		"VKUBELET_RESOLV_CONF="+resolvConf, "VKUBELET_STATIC_POD_PATH="+n.path("manifests"))
	n.Start()
	outage := n.PrepareOfflineBoot(func(_, script string) *v1.Pod { return n.pod(script) })

	// The web pod's image takes a Secret, which is not kept.
	_, err = n.Admin.CoreV1().Secrets(n.Name).Create(t.Context(), &v1.Secret{
		ObjectMeta: harness.Named("pull"), Type: v1.SecretTypeDockerConfigJson,
		StringData: map[string]string{v1.DockerConfigJsonKey: dockerConfig(private.Address, "pod")},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	n.SetConfigMap("site", map[string]string{"index.html": "open"})
	expect.NoError(t, os.Mkdir(n.path("local"), 0o755))
	n.bind("local", v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: n.path("local")}})
	web := harness.Pin(n.podOf(private.Address+"/edge:1", `for dir in local disk memory; do echo -n x >>/$dir/runs; done
		note web "$(cat /mark):$(cat /local/runs):$(cat /disk/runs):$(cat /memory/runs):$(grep -o '198.*' /etc/resolv.conf)"; httpd -h /site
		(until grep -q 198.51.100.54 /etc/resolv.conf; do sleep 0.2; done; note resolves yes) & `+idle))
	harness.MainOf(web).ImagePullPolicy = v1.PullAlways
	web.Spec.ImagePullSecrets = []v1.LocalObjectReference{harness.Ref("pull")}
	web.Spec.DNSPolicy = v1.DNSDefault
	harness.Mount(web, "site", harness.ConfigMapVolume("site"))
	harness.Mount(web, "local", claimed("local"))
	harness.Mount(web, "disk", emptyDir())
	harness.Mount(web, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	hostPort := n.publish(web)
	web = n.Run(web)
	n.Notes("web", 1)

	// Another pod's pull moves the tag.
	pushAs(t, "edge:1", marked(t, "second"))
	later := n.pulling(private.Address+"/edge:1", v1.PullAlways)
	later.Spec.ImagePullSecrets = web.Spec.ImagePullSecrets
	n.prints(later, "second")
	// This one has no right to that image, and must not gain it offline.
	intruder := n.Create(harness.Pin(n.podOf(private.Address+"/edge:1", "note intruder run; "+idle)))
	n.waits(intruder, "ImagePullBackOff")

	static := n.podOf(public.Address+"/busybox:1", "note static run; "+idle)
	static.APIVersion, static.Kind = "v1", "Pod"
	static.Namespace = n.Name
	static.Spec.NodeName = ""
	static.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(static).ImagePullPolicy = v1.PullAlways
	manifest, err := json.Marshal(static)
	expect.NoError(t, err)
	n.write("manifests/static.json", string(manifest))
	n.Notes("static", 1)

	var booted time.Time
	outage.Boot(func() {
		booted = time.Now()
		private.Cut()
		public.Cut()
		n.write("resolv.conf", "")
	})
	expect.Equal(t, "the web pod's runs", n.Notes("web", 2), []string{"first:x:x:x:198.51.100.53", "first:xx:xx:x:198.51.100.53"})
	n.AwaitPage(web.Status.PodIP, "open")
	if took := time.Since(booted); took > 30*time.Second {
		t.Errorf("the web pod answered %s after the boot, and 30 seconds are promised", took)
	}
	n.AwaitPage(hostPort, "open")
	n.Notes("static", 2)

	n.write("resolv.conf", "nameserver 198.51.100.54\n")
	outage.Reconnect()
	outage.AwaitRestarts(web, 1)
	expect.Equal(t, "its address", n.Get(web).Status.PodIP, web.Status.PodIP)
	n.Notes("resolves", 1)
	expect.Equal(t, "the runs of the web pod and the static one", []int{len(n.Notes("web", 1)), len(n.Notes("static", 1))}, []int{2, 2})
	expect.Equal(t, "whether the pod with no pull secret ran", exists(n.Scratch("intruder")), false)

	// A static pod that comes again has its earlier UID.
	public.Restore()
	expect.NoError(t, os.Rename(n.path("manifests/static.json"), n.path("static.json")))
	isMirror := func(v harness.Version[*v1.Pod]) bool { return v.Object.Name == static.Name+"-"+n.Name }
	old := n.PodHistory.Await(t, "the mirror pod to go", func(v harness.Version[*v1.Pod]) bool { return isMirror(v) && v.Gone })
	expect.NoError(t, os.Rename(n.path("static.json"), n.path("manifests/static.json")))
	again := n.PodHistory.Await(t, "a new mirror pod", func(v harness.Version[*v1.Pod]) bool {
		return isMirror(v) && v.Object.UID != old.UID && harness.Ready(v.Object)
	})
	expect.Equal(t, "its restarts", harness.StatusOf(again, "main").RestartCount, 0)
	n.Notes("static", 3)
	expect.NoError(t, os.Remove(n.path("manifests/static.json")))
	n.AwaitGone(again)
}
