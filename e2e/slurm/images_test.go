package slurm

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// pushPadded stores busybox with a layer that does not compress, and returns that layer's digest.
func pushPadded(t *testing.T, mebibytes int, names ...string) string {
	t.Helper()
	padding := make([]byte, mebibytes<<20)
	rand.Read(padding)
	base, err := registry.Busybox()
	expect.NoError(t, err)
	lower, err := registry.Files{"/padding": {Data: padding}, "/a/gone": {}, "/link": {Link: "a"}}.Gzip()
	expect.NoError(t, err)
	upper, err := registry.Files{"/a/.wh.gone": {}, "/link/shown": {}}.Zstd()
	expect.NoError(t, err)
	image, err := registry.Image(registry.Config{User: "nobody"}, base, lower, upper)
	expect.NoError(t, err)
	for _, name := range names {
		_, err := site.Registry.Push(name, image)
		expect.NoError(t, err)
	}
	digest, err := lower.Digest()
	expect.NoError(t, err)
	return digest.String()
}

func TestImagesArePulledOnceIntoABoundedCache(t *testing.T) {
	t.Parallel()
	const password = "open-sesame"
	// The cache has room for one of the first two, and never for the third.
	n := startNode(t, "VKUBELET_SLURM_IMAGE_CACHE_SIZE=16Mi")
	privateLayer := pushPadded(t, 8, "private:1", "private:2")
	flakyLayer := pushPadded(t, 8, "flaky:1")
	pushPadded(t, 24, "huge:1")

	var downloads atomic.Int32
	var mended atomic.Bool
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, given, _ := r.BasicAuth()
		switch {
		case given != password && (r.URL.Path == "/v2/" || strings.HasPrefix(r.URL.Path, "/v2/private/")):
			w.Header().Set("WWW-Authenticate", `Basic realm="registry"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		case strings.HasSuffix(r.URL.Path, flakyLayer) && !mended.Load():
			fmt.Fprint(w, strings.Repeat("not a layer", 100))
			return
		case strings.HasSuffix(r.URL.Path, privateLayer):
			downloads.Add(1)
		}
		site.Registry.ServeHTTP(w, r)
	}))
	t.Cleanup(front.Close)
	host := front.Listener.Addr().String()
	_, err := n.Admin.CoreV1().Secrets(n.Name).Create(t.Context(), &v1.Secret{
		ObjectMeta: harness.Named("pull"), Type: v1.SecretTypeDockerConfigJson,
		StringData: map[string]string{v1.DockerConfigJsonKey: fmt.Sprintf(`{"auths": {%q: {"username": "pod", "password": %q}}}`, host, password)},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)

	create := func(name, image string, secrets ...v1.LocalObjectReference) *v1.Pod {
		pod := n.pod(name, "echo $(id -un) $(ls /a) $(wc -c </padding)")
		harness.MainOf(pod).Image = host + "/" + image
		harness.MainOf(pod).ImagePullPolicy = v1.PullIfNotPresent
		pod.Spec.ImagePullSecrets = secrets
		return n.Create(pod)
	}
	succeeds := func(pod *v1.Pod) {
		expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
		n.AwaitLogs(pod, "nobody shown 8388608")
	}
	fails := func(pod *v1.Pod, cause string) {
		pod = n.Await(pod, "wait for its image", harness.Waiting("ErrImagePull"))
		expect.Contains(t, "message", harness.StatusOf(pod, "main").State.Waiting.Message, cause)
	}
	remove := func(pods ...*v1.Pod) {
		for _, pod := range pods {
			n.Delete(pod)
			n.AwaitGone(pod)
		}
	}
	cached := func(pattern string) []string {
		files, err := filepath.Glob(filepath.Join(n.shared, "*", "images", pattern))
		expect.NoError(t, err)
		return files
	}

	first, second := create("first", "private:1", harness.Ref("pull")), create("second", "private:2", harness.Ref("pull"))
	succeeds(first)
	succeeds(second)
	expect.Equal(t, "downloads for two tags", downloads.Load(), 1)
	n.AwaitNode("list the image", func(node *v1.Node) bool { return len(node.Status.Images) == 1 })
	stranger, huge := create("stranger", "private:1"), create("huge", "huge:1")
	fails(stranger, "401")
	fails(huge, "VKUBELET_SLURM_IMAGE_CACHE_SIZE is 16.0Mi")
	remove(first, second, stranger, huge)
	evicted := cached("*.sqfs")
	expect.Equal(t, "images", len(evicted), 1)

	flaky := create("flaky", "flaky:1")
	fails(flaky, "layer "+flakyLayer)
	mended.Store(true)
	succeeds(flaky)
	expect.Equal(t, "files in the cache", len(cached("*")), 2)
	expect.Lacks(t, "the cache", strings.Join(cached("*"), " "), evicted[0])
	expect.Equal(t, "jobs", len(n.jobs("all")), 3)
	expect.Lacks(t, "the agent's log", n.AgentLog(), password)
}
