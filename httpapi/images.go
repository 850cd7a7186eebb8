package httpapi

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// ImportEvent is a line of JSON in the answer to an import. The last one has no Progress.
type ImportEvent struct {
	Progress *provider.ImportProgress `json:"progress,omitempty"`
	Images   []provider.Image         `json:"images,omitempty"`
	Error    string                   `json:"error,omitempty"`
}

var errNoImages = errors.New("this node's provider keeps no images")

func (l *local) withImages(h handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if l.Images == nil {
			return refusef(http.StatusNotImplemented, "%v", errNoImages)
		}
		return h(w, r)
	}
}

func (l *local) listImages(w http.ResponseWriter, r *http.Request) error {
	images, err := l.Images.Images(r.Context())
	if err != nil {
		return err
	}
	return writeJSON(w, &images)
}

func (l *local) removeImage(w http.ResponseWriter, r *http.Request) error {
	removed, err := l.Images.RemoveImage(r.Context(), r.URL.Query().Get("name"))
	switch {
	case errors.Is(err, provider.ErrImageNotFound):
		return refusef(http.StatusNotFound, "%v", err)
	case errors.Is(err, provider.ErrImageInUse):
		return refusef(http.StatusConflict, "%v", err)
	case err != nil:
		return err
	}
	return writeJSON(w, &removed)
}

// importImages answers with ImportEvents while it reads the request's body. Even a refusal
// is one of them, so that it reaches a client which is still sending.
func (l *local) importImages(w http.ResponseWriter, r *http.Request) error {
	control := http.NewResponseController(w)
	// An archive may come slowly, from a pipe.
	if err := errors.Join(control.EnableFullDuplex(), control.SetReadDeadline(time.Time{})); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = control.SetReadDeadline(time.Now()) })()

	w.Header().Set("Content-Type", "application/jsonl")
	w.Header().Set("Connection", "close")
	out := &flushWriter{w: w}
	_ = out.flush() // a client that has the headers notices our end, even while its archive stalls
	events := json.NewEncoder(out)
	send := func(event ImportEvent) {
		// A client that has stopped reading must not hold up the store.
		_ = control.SetWriteDeadline(time.Now().Add(lingerTimeout))
		if events.Encode(event) != nil {
			cancel()
		}
	}

	var result ImportEvent
	err := errNoImages
	if l.Images != nil {
		result.Images, err = l.Images.ImportImages(ctx, r.Body, provider.ImportOptions{
			Name:     r.URL.Query().Get("name"),
			Progress: func(progress provider.ImportProgress) { send(ImportEvent{Progress: &progress}) },
		})
	}
	switch {
	case err != nil && l.kubelet.stopping.Err() != nil:
		result.Error = errShuttingDown.Error()
	case err != nil:
		result.Error = err.Error()
	}
	send(result)

	// A client whose write fails drops the answer, so the rest is read until it hangs up.
	linger := time.AfterFunc(lingerTimeout, cancel)
	defer linger.Stop()
	_, _ = io.Copy(io.Discard, r.Body)
	return nil
}
