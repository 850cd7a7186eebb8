package auth_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/kube/auth"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func reviewer[T any](decide func(*T)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var review T
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		decide(&review)
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(&review)
	}
}

// startReviews knows alice's token, and lets her read stats.
func startReviews(t *testing.T) (*httptest.Server, kubernetes.Interface) {
	mux := http.NewServeMux()
	mux.Handle("POST /apis/authentication.k8s.io/v1/tokenreviews", reviewer(func(r *authenticationv1.TokenReview) {
		r.Status.Authenticated, r.Status.User.Username = r.Spec.Token == "good", "alice"
	}))
	mux.Handle("POST /apis/authorization.k8s.io/v1/subjectaccessreviews", reviewer(func(r *authorizationv1.SubjectAccessReview) {
		r.Status.Allowed = r.Spec.User == "alice" && r.Spec.ResourceAttributes.Subresource == "stats"
	}))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	client, err := kubernetes.NewForConfig(&rest.Config{Host: server.URL, ContentConfig: rest.ContentConfig{ContentType: "application/json"}})
	must(t, err)
	return server, client
}

// newIdentity makes a client certificate that is its own authority.
func newIdentity(t *testing.T, name string) *x509.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	cert, err := x509.ParseCertificate(der)
	must(t, err)
	return cert
}

func TestAuthentication(t *testing.T) {
	_, client := startReviews(t)
	trusted, stranger := newIdentity(t, "bob"), newIdentity(t, "bob")
	ca, err := auth.NewClientCA(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: trusted.Raw}))
	must(t, err)
	if err := ca.Set([]byte("not PEM")); err == nil || !strings.Contains(err.Error(), "client CA") {
		t.Errorf("a damaged CA gave %v", err)
	}
	for name, c := range map[string]struct {
		ca          *auth.ClientCA
		cert        *x509.Certificate
		token, want string
	}{
		"nothing":                 {ca: ca},
		"good token":              {ca: ca, token: "good", want: "alice"},
		"good token and no CA":    {token: "good", want: "alice"},
		"bad token":               {ca: ca, token: "bad"},
		"trusted certificate":     {ca: ca, cert: trusted, want: "bob"},
		"other certificate":       {ca: ca, cert: stranger},
		"a certificate and no CA": {cert: trusted},
	} {
		authn, _, err := auth.New(client, c.ca)
		must(t, err)
		request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/pods", nil)
		if c.token != "" {
			request.Header.Set("Authorization", "Bearer "+c.token)
		}
		if c.cert != nil {
			request.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{c.cert}}
		}
		response, ok, err := authn.AuthenticateRequest(request)
		if ok != (c.want != "") || ok && response.User.GetName() != c.want {
			t.Errorf("%s: got %+v, %v; want user %q", name, response, err, c.want)
		}
	}
}

func TestAuthorizationOutlivesTheAPIServer(t *testing.T) {
	server, client := startReviews(t)
	_, authz, err := auth.New(client, nil)
	must(t, err)
	check := func(subresource string, wantAllowed, wantErr bool) {
		t.Helper()
		decision, _, err := authz.Authorize(t.Context(), authorizer.AttributesRecord{
			User: &user.DefaultInfo{Name: "alice"}, Verb: "get", Resource: "nodes", Subresource: subresource, ResourceRequest: true,
		})
		if (decision == authorizer.DecisionAllow) != wantAllowed || (err != nil) != wantErr {
			t.Errorf("%s: got %v, %v", subresource, decision, err)
		}
	}
	check("stats", true, false)
	check("proxy", false, false)
	server.Close()
	check("stats", true, false)
	check("metrics", false, true)
}
