package httpapi

import (
	"net/http"
	"net/http/pprof"
)

func (k *kubelet) configz(w http.ResponseWriter, _ *http.Request) error {
	return writeJSON(w, &k.Config)
}

func profile(w http.ResponseWriter, r *http.Request) error {
	switch r.PathValue("name") {
	case "profile":
		pprof.Profile(w, r)
	case "trace":
		pprof.Trace(w, r)
	case "symbol":
		pprof.Symbol(w, r)
	default:
		pprof.Index(w, r)
	}
	return nil
}
