#include "backend/network.h"

namespace longtune {
namespace {

class NoNetwork final : public Network {
 public:
  NoNetwork() : Network({}) {}

  Ticket start(const Exchange& exchange) override {
    ensure(exchange.empty(), "a lone rank has no peer");
    return {};
  }
  void wait(Ticket /*ticket*/) override {}
};

}  // namespace

Network& no_network() {
  static NoNetwork network;
  return network;
}

}  // namespace longtune
