package registry

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func FuzzName(f *testing.F) {
	for _, seed := range []string{"nginx", "index.docker.io/a/b:1", "[::1]:5000/a:t@sha256:" + strings.Repeat("a", 64), "localhost/a", "Host/a", "a//b", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, err := ParseName(text)
		if err != nil {
			return
		}
		if again, err := ParseName(name.String()); again != name || (name.Tag == "") == (name.Digest == "") || !filepath.IsLocal(name.path) {
			t.Errorf("%q gives %+v, and that %+v, %v", text, name, again, err)
		}
		if !covers(scopeOf("https://"+name.registry+"/v1/"), name.Repository()) {
			t.Errorf("a credential for %s does not cover %s", name.registry, name)
		}
	})
}

// FuzzDockerConfig checks that a fault quotes nothing, and that a credential goes only to a host that it names.
func FuzzDockerConfig(f *testing.F) {
	f.Add([]byte(`{"auths":{"https://r.example/v1/":{"auth":"dTpw"},"*.example:5000":{"username":"u","password":"p"}}}`))
	f.Add([]byte(`{"auths":{"r.example.other":{"auth":"dTpw"},"r.example/app":{"auth":"!"},"":{"auth":"dTpw"}}}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		ring := keyringOf([]*v1.Secret{{Type: v1.SecretTypeDockerConfigJson, Data: map[string][]byte{v1.DockerConfigJsonKey: content}}})
		for _, problem := range ring.problems {
			if problem != `pull secret "" is not a valid Docker config` {
				t.Errorf("the fault is %q", problem)
			}
		}
		for _, c := range ring.lookUp("r.example/app") {
			host, prefix, _ := strings.Cut(c.scope, "/")
			if strings.TrimSuffix(host, ":") != "r.example" && !strings.ContainsAny(host, `*?[]\`) || !slices.Contains([]string{"", "a", "ap", "app"}, prefix) {
				t.Errorf("r.example/app gets the credential of %q", c.scope)
			}
		}
	})
}
