package join

import (
	"context"
	"crypto/ecdsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	userPrefix = "system:node:"
	nodesGroup = "system:nodes"

	// A CSR that is not approved within autoApprovalTimeout is reported, and again after each reminderInterval.
	autoApprovalTimeout, reminderInterval = time.Second, 2 * time.Minute
)

// purpose is part of the name of a CSR. Approval depends on the requesting user,
// who differs between a join and a renewal, so the two must not share a CSR.
type purpose string

const (
	joining  purpose = "join"
	renewing purpose = "renew"
	serving  purpose = "serving"
)

// certificateRequest obtains one certificate. Its key is kept until the certificate is stored,
// and its CSR is named after the key, so that a restart finds the same one.
type certificateRequest struct {
	purpose  purpose
	dir      string
	nodeName string
	// ips are for a serving certificate.
	ips []net.IP
	// replaces may be nil. Its key is not used again.
	replaces *tls.Certificate
	// keep stores the result, which is in PEM.
	keep func(cert, key []byte) error
	log  *slog.Logger
}

// deniedError is for a CSR that will never be signed.
type deniedError struct {
	name      string
	condition certificatesv1.CertificateSigningRequestCondition
}

func (e *deniedError) Error() string {
	verdict := "was denied"
	if e.condition.Type == certificatesv1.CertificateFailed {
		verdict = "could not be signed"
	}
	return fmt.Sprintf("the CSR %s %s (%s: %s); %v", e.name, verdict, e.condition.Reason, e.condition.Message, e.Unwrap())
}

// Unwrap returns the fix.
func (e *deniedError) Unwrap() error {
	return provider.Fix("to let the agent ask again, run `kubectl delete csr " + e.name + "`")
}

// obtain waits for as long as the CSR is pending and the API server answers.
func (r certificateRequest) obtain(ctx context.Context, client *kube.Client) (*tls.Certificate, error) {
	keyPEM, key, err := r.key()
	if err != nil {
		return nil, fmt.Errorf("keeping a new key: %w", err)
	}
	csr, err := r.compose(key)
	if err != nil {
		return nil, err
	}
	if _, err := client.Heartbeat.CertificatesV1().CertificateSigningRequests().Create(ctx, csr, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, err
	}
	certPEM, err := r.await(ctx, client, csr.Name)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err == nil && r.purpose != serving && pair.Leaf.Subject.CommonName != userPrefix+r.nodeName {
		err = fmt.Errorf("it is for %q", pair.Leaf.Subject.CommonName)
	}
	if err != nil {
		return nil, fmt.Errorf("the certificate in the CSR %s is unusable: %w; run `kubectl delete csr %[1]s`", csr.Name, err)
	}
	if err := r.keep(certPEM, keyPEM); err != nil {
		return nil, fmt.Errorf("keeping the certificate: %w", err)
	}
	_ = os.Remove(r.keyFile()) // if this fails, key still makes a new one, since this one is in use
	return &pair, nil
}

func (r certificateRequest) keyFile() string {
	if r.purpose == serving {
		return filepath.Join(r.dir, "serving-next.key")
	}
	return filepath.Join(r.dir, "node-next.key")
}

// keptKey returns nil for a key that is missing or damaged.
func (r certificateRequest) keptKey() ([]byte, *ecdsa.PrivateKey) {
	keyPEM, _ := os.ReadFile(r.keyFile())
	parsed, _ := keyutil.ParsePrivateKeyPEM(keyPEM)
	key, _ := parsed.(*ecdsa.PrivateKey)
	return keyPEM, key
}

func (r certificateRequest) key() ([]byte, *ecdsa.PrivateKey, error) {
	if keyPEM, key := r.keptKey(); key != nil && (r.replaces == nil || !key.Equal(r.replaces.PrivateKey)) {
		return keyPEM, key, nil
	}
	keyPEM, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return nil, nil, err
	}
	parsed, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return nil, nil, err
	}
	return keyPEM, parsed.(*ecdsa.PrivateKey), writePrivate(r.keyFile(), keyPEM)
}

func (r certificateRequest) compose(key *ecdsa.PrivateKey) (*certificatesv1.CertificateSigningRequest, error) {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: userPrefix + r.nodeName, Organization: []string{nodesGroup}}}
	signer, usage := certificatesv1.KubeAPIServerClientKubeletSignerName, certificatesv1.UsageClientAuth
	if r.purpose == serving {
		template.DNSNames, template.IPAddresses = []string{r.nodeName}, r.ips
		signer, usage = certificatesv1.KubeletServingSignerName, certificatesv1.UsageServerAuth
	}
	encoded, err := certutil.MakeCSRFromTemplate(key, template)
	if err != nil {
		return nil, err
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	digest := sha256.Sum256(append(public, slices.Concat(r.ips...)...))
	return &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s-%s-%x", r.nodeName, r.purpose, digest[:6])},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: encoded, SignerName: signer, Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, usage},
		},
	}, nil
}

func (r certificateRequest) await(ctx context.Context, client *kube.Client, name string) (cert []byte, err error) {
	timeout := autoApprovalTimeout
	what := fmt.Sprintf("approval of the node's CSR (kubectl certificate approve %s)", name)
	err = kube.Await(ctx, r.log, what, func(ctx context.Context) error {
		csr, err := watchCSR(ctx, client, name, timeout)
		if err != nil {
			return kube.Final(err)
		}
		timeout = reminderInterval
		cert = csr.Status.Certificate
		switch denial := denialOf(csr); {
		case denial != nil:
			return kube.Final(denial)
		case len(cert) > 0:
			return nil
		case len(csr.Status.Conditions) > 0:
			return fmt.Errorf("it is approved, but nothing has signed it; the controller manager needs a key for %s", csr.Spec.SignerName)
		}
		return errors.New("it is pending")
	})
	return cert, err
}

// ErrPending is Check's finding about a CSR that nobody has approved or denied.
var ErrPending = errors.New("waits for approval")

// checkPending says what holds up a CSR that was made earlier, and changes nothing.
func (r certificateRequest) checkPending(ctx context.Context, client *kube.Client) error {
	_, key := r.keptKey()
	if key == nil {
		return nil
	}
	csr, err := r.compose(key)
	if err == nil {
		csr, err = client.Heartbeat.CertificatesV1().CertificateSigningRequests().Get(ctx, csr.Name, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	switch denial := denialOf(csr); {
	case denial != nil:
		return denial
	case len(csr.Status.Certificate) > 0:
		return nil
	case len(csr.Status.Conditions) > 0:
		return fmt.Errorf("the CSR %s is approved, but nothing has signed it; %w", csr.Name, provider.Fix("give the controller manager a key for "+csr.Spec.SignerName))
	}
	return fmt.Errorf("the CSR %s %w; %w", csr.Name, ErrPending, provider.Fix("kubectl certificate approve "+csr.Name))
}

// denialOf returns a *deniedError if the CSR will never be signed.
func denialOf(csr *certificatesv1.CertificateSigningRequest) error {
	for _, condition := range csr.Status.Conditions {
		if condition.Type == certificatesv1.CertificateDenied || condition.Type == certificatesv1.CertificateFailed {
			return &deniedError{csr.Name, condition}
		}
	}
	return nil
}

// watchCSR returns the CSR once it is signed or refused, or as it is when timeout or the watch ends.
func watchCSR(ctx context.Context, client *kube.Client, name string, timeout time.Duration) (*certificatesv1.CertificateSigningRequest, error) {
	csr, err := client.Heartbeat.CertificatesV1().CertificateSigningRequests().Get(ctx, name, metav1.GetOptions{})
	if err != nil || settled(csr) {
		return csr, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// With no resource version, the watch starts with the CSR as it is now.
	changes, err := client.CertificatesV1().CertificateSigningRequests().Watch(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, name).String(),
	})
	if err != nil {
		if ctx.Err() != nil {
			err = nil
		}
		return csr, err
	}
	defer changes.Stop()
	for change := range changes.ResultChan() {
		if change.Type == watch.Deleted {
			return nil, fmt.Errorf("the CSR %s was deleted", name)
		}
		if changed, ok := change.Object.(*certificatesv1.CertificateSigningRequest); ok {
			if csr = changed; settled(csr) {
				break
			}
		}
	}
	return csr, nil
}

func settled(csr *certificatesv1.CertificateSigningRequest) bool {
	return len(csr.Status.Certificate) > 0 || denialOf(csr) != nil
}

func writePrivate(path string, content []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(dir), renameio.IgnoreUmask())
}

const (
	firstPause, longestPause = time.Second, 5 * time.Minute
	// longestSleep bounds how late a suspended host, or one whose clock was set, renews.
	longestSleep = time.Hour
)

// renewalTime falls at 70 to 90% of a certificate's life, as the kubelet's does.
// Signers backdate, so the life of one that was just received counts from then.
func renewalTime(cert *x509.Certificate, received time.Time) time.Time {
	start := cert.NotBefore
	if received.After(start) {
		start = received.Round(0) // compared by the wall clock
	}
	return start.Add(time.Duration(float64(cert.NotAfter.Sub(start)) * (0.7 + 0.2*rand.Float64())))
}

// sleepUntil reports whether the time came before ctx ended.
func sleepUntil(ctx context.Context, when time.Time) bool {
	for ctx.Err() == nil && time.Until(when) > 0 {
		kube.Sleep(ctx, min(time.Until(when), longestSleep))
	}
	return ctx.Err() == nil
}

// csrThrottle backs off when CSRs follow each other closely, as when a signer's
// certificates are refused or the clock is wrong. The zero value allows one at once.
type csrThrottle struct {
	backoff wait.Backoff
	// next is when the next CSR may be made. One that is answered after resetAt restarts the back-off.
	next, resetAt time.Time
}

func (t *csrThrottle) wait(ctx context.Context) { sleepUntil(ctx, t.next) }

func (t *csrThrottle) answered() {
	if time.Now().After(t.resetAt) {
		t.backoff = wait.Backoff{Duration: firstPause, Factor: 2, Cap: longestPause, Steps: math.MaxInt}
	}
	pause := t.backoff.Step()
	t.next = time.Now().Add(pause)
	t.resetAt = t.next.Add(pause + firstPause)
}
