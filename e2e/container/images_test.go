package container

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// marked is an image whose file /mark holds the text.
func marked(t *testing.T, text string) oci.Image {
	t.Helper()
	return build(t, registry.Config{}, registry.Files{"/mark": registry.Text(text + "\n")})
}

func (n node) pulling(image string, policy v1.PullPolicy) *v1.Pod {
	pod := n.podOf(image, "cat /mark")
	harness.MainOf(pod).ImagePullPolicy = policy
	return pod
}

func TestImages(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	for name, test := range map[string]func(*testing.T, node){
		"PoliciesAndDigests": policiesAndDigests, "Index": index, "Layers": layers, "PullFailure": pullFailure,
		"OddConfig": oddConfig,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, n.in(t))
		})
	}
}

func oddConfig(t *testing.T, n node) {
	config := registry.Config{Env: []string{"PATH=/bin", "BARE", "=nameless", "A=kept"}, StopSignal: "SIGNOPE"}
	pod := n.podOf(push(t, build(t, config, nil)), `echo $A; tr '\0' '\n' </proc/1/environ | grep -e ^BARE -e nameless || echo dropped`)
	n.prints(pod, "kept", "dropped")
	expect.Contains(t, "event", n.AwaitEvent(n.Get(pod), "InvalidStopSignal").Message, "SIGNOPE")
}

func policiesAndDigests(t *testing.T, n node) {
	old := marked(t, "old")
	name := pushAs(t, "moving:1", old)
	digest, err := old.Digest()
	expect.NoError(t, err)
	pinned := images.Host + "/moving@" + digest.String()

	never := n.Create(n.pulling(name, v1.PullNever))
	n.waits(never, "ErrImageNeverPull")
	n.remove(never)
	first := n.pulling(name, v1.PullIfNotPresent)
	n.prints(first, "old")
	first = n.Get(first)
	expect.Equal(t, "image ID", harness.StatusOf(first, "main").ImageID, pinned)
	expect.Equal(t, "event", n.AwaitEvent(first, "Pulling").Message, fmt.Sprintf("Pulling image %q", name))
	expect.Contains(t, "event", n.AwaitEvent(first, "Pulled").Message, fmt.Sprintf("Successfully pulled image %q", name))

	pushAs(t, "moving:1", marked(t, "new"))
	second := n.pulling(name, v1.PullIfNotPresent)
	n.prints(second, "old")
	expect.Contains(t, "event", n.AwaitEvent(n.Get(second), "Pulled").Message, "already present on machine")
	n.prints(n.pulling(name, v1.PullAlways), "new")
	n.prints(n.pulling(name, v1.PullNever), "new")
	n.prints(n.pulling(pinned, v1.PullAlways), "old")
}

func index(t *testing.T, n node) {
	var all oci.ImageIndex = empty.Index
	for _, architecture := range []string{"mips", runtime.GOARCH, "sparc64"} {
		all = mutate.AppendManifests(all, mutate.IndexAddendum{
			Add: marked(t, architecture), Descriptor: oci.Descriptor{Platform: &oci.Platform{OS: "linux", Architecture: architecture}},
		})
	}
	name, err := images.Push("index:1", all)
	expect.NoError(t, err)
	n.prints(n.pulling(name, v1.PullAlways), runtime.GOARCH)
}

func layers(t *testing.T, n node) {
	lower, err := registry.Files{"/a/gone": {}, "/a/kept": {Mode: 0o4750, UID: 5, GID: 6}, "/b/hidden": {}}.Gzip()
	expect.NoError(t, err)
	upper, err := registry.Files{"/a/.wh.gone": {}, "/b/.wh..wh..opq": {}, "/b/shown": {}}.Zstd()
	expect.NoError(t, err)
	image, err := registry.Image(registry.Config{}, images.base, lower, upper)
	expect.NoError(t, err)
	name := push(t, image)
	for range 2 { // One container's changes do not reach the next.
		n.prints(n.podOf(name, "ls /a; ls /b; stat -c '%a %u %g' /a/kept; rm /a/kept"), "kept", "shown", "4750 5 6")
	}
}

func pullFailure(t *testing.T, n node) {
	name := images.Host + "/late:1"
	pod := n.Create(n.pulling(name, v1.PullIfNotPresent))
	n.waits(n.Create(n.pulling("Not A Name", v1.PullAlways)), "InvalidImageName")
	expect.Contains(t, "message", n.waits(pod, "ImagePullBackOff"), fmt.Sprintf("Back-off pulling image %q", name))
	for _, message := range []string{fmt.Sprintf("Failed to pull image %q", name), "Error: ErrImagePull", "Error: ImagePullBackOff", "Back-off pulling image"} {
		n.Events.Await(t, "the event "+message, func(v harness.Version[*v1.Event]) bool {
			return v.Object.InvolvedObject.UID == pod.UID && strings.HasPrefix(v.Object.Message, message)
		})
	}
	pushAs(t, "late:1", marked(t, "late"))
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}

const password = "open-sesame"

// front serves the registry at the machine's address: over TLS if there is an
// authority, and only to the user if there is one.
func front(t *testing.T, authority *controlplane.Authority, user string) (host string) {
	t.Helper()
	listener, err := net.Listen("tcp", machine.IP+":0")
	expect.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if name, given, _ := r.BasicAuth(); user != "" && (name != user || given != password) {
			w.Header().Set("WWW-Authenticate", `Basic realm="registry"`)
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		images.ServeHTTP(w, r)
	})}}
	t.Cleanup(server.Close)
	if authority == nil {
		server.Start()
		return listener.Addr().String()
	}
	pair, err := authority.Issue(controlplane.User{Name: "registry"}, machine.IP)
	expect.NoError(t, err)
	certificate, err := tls.X509KeyPair(pair.Cert, pair.Key)
	expect.NoError(t, err)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
	server.StartTLS()
	return listener.Addr().String()
}

func dockerConfig(host, user string) string {
	return fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, base64.StdEncoding.EncodeToString([]byte(user+":"+password)))
}

func TestRegistries(t *testing.T) {
	t.Parallel()
	private, err := controlplane.NewAuthority("private")
	expect.NoError(t, err)
	unknown, err := controlplane.NewAuthority("unknown")
	expect.NoError(t, err)
	forNode, forPod, plain := front(t, private, "node"), front(t, private, "pod"), front(t, nil, "")
	pushAs(t, "fronted:1", marked(t, "fronted"))

	n := newNode(t)
	n.Env = append(n.Env,
		"VKUBELET_REGISTRY_CA="+n.write("registry-ca.crt", string(private.PEM)),
		"VKUBELET_DOCKER_CONFIG="+n.write("docker.json", dockerConfig(forNode, "node")),
		"VKUBELET_PLAIN_HTTP_REGISTRIES="+plain,
		"VKUBELET_REGISTRY_MIRRORS=mirrored.test=http://"+images.Host,
	)
	n.Start()
	from := func(host string) *v1.Pod { return n.pulling(host+"/fronted:1", v1.PullAlways) }

	for _, host := range []string{forNode, plain, "mirrored.test"} {
		n.prints(from(host), "fronted")
	}
	for host, cause := range map[string]string{forPod: "401", front(t, unknown, ""): "certificate", front(t, nil, ""): "HTTP"} {
		pod := n.Create(from(host))
		failure := n.Events.Await(t, "a failed pull from "+host, func(v harness.Version[*v1.Event]) bool {
			return v.Object.InvolvedObject.UID == pod.UID && strings.HasPrefix(v.Object.Message, "Failed to pull")
		})
		expect.Contains(t, "event", failure.Message, cause)
		n.remove(pod)
	}

	_, err = n.Admin.CoreV1().Secrets(n.Name).Create(t.Context(), &v1.Secret{
		ObjectMeta: harness.Named("pull"), Type: v1.SecretTypeDockerConfigJson,
		StringData: map[string]string{v1.DockerConfigJsonKey: dockerConfig(forPod, "pod")},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	pod := from(forPod)
	pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{harness.Ref("missing"), harness.Ref("pull")}
	n.prints(pod, "fronted")
	expect.Lacks(t, "the agent's log", n.AgentLog(), password)
}
