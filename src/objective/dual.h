#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace longtune {

// A number with its derivatives with respect to some inputs. A formula that is written in these
// yields its own gradient: this is forward-mode differentiation.
template <size_t inputs>
class Dual {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): formulas mix in constants.
  Dual(double constant = 0) : value_(constant) {}

  static Dual input(size_t index, double value) {
    Dual x{value};
    x.slopes_[index] = 1;
    return x;
  }

  double value() const { return value_; }
  double slope(size_t input) const { return slopes_[input]; }

  friend Dual operator-(Dual x) { return chain(-x.value_, -1, x); }
  friend Dual operator+(Dual x, Dual y) { return chain(x.value_ + y.value_, 1, x, 1, y); }
  friend Dual operator-(Dual x, Dual y) { return x + -y; }
  friend Dual operator*(Dual x, Dual y) {
    return chain(x.value_ * y.value_, y.value_, x, x.value_, y);
  }
  friend Dual operator/(Dual x, double divisor) {
    return chain(x.value_ / divisor, 1 / divisor, x);
  }

  friend Dual square(Dual x) { return x * x; }
  friend Dual relu(Dual x) { return x.value_ <= 0 ? Dual{} : x; }
  friend Dual exp(Dual x) { return chain(std::exp(x.value_), std::exp(x.value_), x); }
  friend Dual log_sigmoid(Dual x) {
    return chain(std::min(x.value_, 0.0) - std::log1p(std::exp(-std::abs(x.value_))),
                 1 / (1 + std::exp(x.value_)), x);
  }
  friend Dual sigmoid(Dual x) { return exp(log_sigmoid(x)); }
  // log(p / (1 - p)), from log p. A p that float32 has rounded to 1 still has finite odds.
  friend Dual log_odds(Dual log_p) {
    const double rest =
        std::max<double>(-std::expm1(log_p.value_), std::numeric_limits<float>::epsilon() / 2);
    return chain(log_p.value_ - std::log(rest), 1 / rest, log_p);
  }

 private:
  // The chain rule, for a function of x and y that has this value and these partial derivatives.
  static Dual chain(double value, double by_x, Dual x, double by_y = 0, Dual y = {}) {
    Dual result{value};
    for (size_t input = 0; input < inputs; ++input)
      result.slopes_[input] = by_x * x.slopes_[input] + by_y * y.slopes_[input];
    return result;
  }

  double value_;
  std::array<double, inputs> slopes_{};
};

}  // namespace longtune
