package httpapi

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	admissionv1 "k8s.io/api/admission/v1"
)

const (
	// maxReviewBytes has room for two of the API server's largest objects, as in an update.
	maxReviewBytes = 7 << 20
	// maxReviewCommas bounds a review's decoded size: three bytes can stand for a whole container.
	maxReviewCommas = 50_000
	// heldReviewBytes bounds the bodies that are held at once. Each counts for leastReviewBytes at least.
	heldReviewBytes, leastReviewBytes = 16 << 20, 64 << 10
)

// WebhookOptions configures the admission webhook.
type WebhookOptions struct {
	Certificate tls.Certificate
	// Review is called for one request at a time. Its error means a bad request.
	Review func(*admissionv1.AdmissionRequest) (*admissionv1.AdmissionResponse, error)
	Log    *slog.Logger
}

// webhook does not authenticate its callers, so it bounds what they cost, and logs nothing that they send.
type webhook struct {
	WebhookOptions
	held *semaphore.Weighted
	// decoding lets only one review at a time be in memory as objects.
	decoding sync.Mutex
	answered atomic.Uint64
}

// WebhookPair makes a certificate for the address, and returns it in PEM too. It is
// kept in memory alone, so each run makes a new one.
func WebhookPair(nodeName string, ip net.IP) (pair tls.Certificate, certPEM []byte, err error) {
	certPEM, keyPEM, err := generatePair(nodeName, []net.IP{ip})
	if err == nil {
		pair, err = tls.X509KeyPair(certPEM, keyPEM)
	}
	return pair, certPEM, err
}

// ServeWebhook serves over TLS until ctx ends, and then returns nil: a POST to /reviews
// is answered, and a GET tells how many have been. It closes the listener.
func ServeWebhook(ctx context.Context, listener net.Listener, opts WebhookOptions) error {
	server := newServer(ctx, nil, opts.Log)
	server.Handler = newWebhook(opts) // which has its own limit for bodies
	server.TLSConfig = &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{opts.Certificate}}
	return serveUntil(ctx, server, func() error { return server.ServeTLS(listener, "", "") }, server.Shutdown)
}

func newWebhook(opts WebhookOptions) http.Handler {
	h := &webhook{WebhookOptions: opts, held: semaphore.NewWeighted(heldReviewBytes)}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /reviews", func(w http.ResponseWriter, r *http.Request) {
		if refused, ok := errors.AsType[*refusal](h.review(w, r)); ok {
			w.Header().Set("Connection", "close") // or the server would wait for the body first
			http.Error(w, refused.message, refused.status)
		}
	})
	mux.HandleFunc("GET /reviews", func(w http.ResponseWriter, _ *http.Request) {
		setPlainText(w)
		_, _ = fmt.Fprint(w, h.answered.Load())
	})
	return mux
}

func (h *webhook) review(w http.ResponseWriter, r *http.Request) error {
	switch {
	case r.ContentLength < 0:
		return refusef(http.StatusLengthRequired, "a review must declare its length")
	case r.ContentLength > maxReviewBytes:
		return refusef(http.StatusRequestEntityTooLarge, "a review may have at most %d bytes", maxReviewBytes)
	}
	weight := max(r.ContentLength, leastReviewBytes)
	if !h.held.TryAcquire(weight) {
		return refusef(http.StatusTooManyRequests, "this node holds at most %d bytes of reviews at once", heldReviewBytes)
	}
	defer h.held.Release(weight)
	body := make([]byte, r.ContentLength)
	if _, err := io.ReadFull(r.Body, body); err != nil {
		return refusef(http.StatusBadRequest, "cannot read the review: %v", err)
	}
	if bytes.Count(body, []byte(",")) > maxReviewCommas {
		return refusef(http.StatusRequestEntityTooLarge, "a review may have at most %d commas", maxReviewCommas)
	}
	answer, err := h.answer(r.Context(), body)
	if err != nil {
		return refusef(http.StatusBadRequest, "%.500s", err)
	}
	h.answered.Add(1)
	return writeJSON(w, answer)
}

func (h *webhook) answer(ctx context.Context, body []byte) (*admissionv1.AdmissionReview, error) {
	h.decoding.Lock()
	defer h.decoding.Unlock()
	if err := ctx.Err(); err != nil { // the caller gave up while it waited
		return nil, err
	}
	var review admissionv1.AdmissionReview
	if err := json.Unmarshal(body, &review); err != nil {
		return nil, fmt.Errorf("the body is no AdmissionReview in JSON: %w", err)
	}
	if review.GroupVersionKind() != admissionv1.SchemeGroupVersion.WithKind("AdmissionReview") || review.Request == nil {
		return nil, fmt.Errorf("the body must be an AdmissionReview of %s, with a request", admissionv1.SchemeGroupVersion)
	}
	response, err := h.Review(review.Request)
	return &admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response}, err
}
